unit_tests += {'name': 'file', 'sources': files('test_file.c')}
unit_tests += {'name': 'queue', 'sources': files('test_queue.c'), 'threaded': true}
unit_tests += {'name': 'segments', 'sources': files('test_segments.c')}
unit_tests += {'name': 'machine', 'sources': files('test_machine.c')}
