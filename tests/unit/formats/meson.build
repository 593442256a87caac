unit_tests += {'name': 'trace', 'sources': files('test_trace.c')}
