unit_tests += {'name': 'draft-governor', 'sources': files('test_draft_governor.c')}
unit_tests += {'name': 'sampler', 'sources': files('test_sampler.c')}
unit_tests += {'name': 'session', 'sources': files('test_session.c'), 'threaded': true, 'reference': true}
