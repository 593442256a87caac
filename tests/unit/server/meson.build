unit_tests += {'name': 'server-request', 'sources': [files('test_request.c'), api_sources, cli_sources]}
