unit_tests += {'name': 'tokenizer', 'sources': files('test_tokenizer.c'), 'threaded': true}
