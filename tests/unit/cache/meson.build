unit_tests += {'name': 'policy', 'sources': files('test_policy.c')}
unit_tests += {'name': 'profile', 'sources': files('test_profile.c')}
unit_tests += {'name': 'residency', 'sources': files('test_residency.c')}
unit_tests += {'name': 'expert-cache', 'sources': files('test_expert_cache.c', 'rig.c'), 'threaded': true}
unit_tests += {'name': 'prefetch', 'sources': files('test_prefetch.c')}
unit_tests += {'name': 'cache-model', 'sources': files('test_cache_model.c', 'rig.c')}
unit_tests += {'name': 'precision', 'sources': files('test_precision.c')}
unit_tests += {'name': 'slots', 'sources': files('test_slots.c')}
