unit_tests += {'name': 'hub-names', 'sources': files('test_names.c')}
