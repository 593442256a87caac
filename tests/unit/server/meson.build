unit_tests += {'name': 'server-request', 'sources': files('test_request.c')}
