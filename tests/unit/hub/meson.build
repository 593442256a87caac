unit_tests += {'name': 'machine', 'sources': files('test_machine.c')}
unit_tests += {'name': 'hub-names', 'sources': files('test_names.c')}
