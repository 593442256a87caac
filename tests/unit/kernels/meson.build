unit_tests += {'name': 'kernel-variants', 'sources': files('test_variants.c')}
unit_tests += {'name': 'cpu-multiply', 'sources': files('test_multiply.c'), 'threaded': true}
unit_tests += {'name': 'cpu-attention', 'sources': files('test_attention.c'), 'threaded': true}
unit_tests += {'name': 'cpu-rows', 'sources': files('test_rows.c'), 'threaded': true}
unit_tests += {'name': 'cpu-recurrent', 'sources': files('test_recurrent.c'), 'threaded': true}
unit_tests += {'name': 'pool', 'sources': files('test_pool.c'), 'threaded': true}
unit_tests += {'name': 'cpu-sparse', 'sources': files('test_sparse.c'), 'threaded': true}
unit_tests += {'name': 'router', 'sources': files('test_router.c')}
