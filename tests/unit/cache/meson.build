unit_tests += {'name': 'policy', 'sources': files('test_policy.c')}
unit_tests += {'name': 'profile', 'sources': files('test_profile.c')}
unit_tests += {'name': 'residency', 'sources': files('test_residency.c')}
