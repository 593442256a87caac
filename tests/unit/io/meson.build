unit_tests += {'name': 'file', 'sources': files('test_file.c')}
