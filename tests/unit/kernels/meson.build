kernel_harness = files('harness.c', '../../../bench/samples.c')
unit_tests += {'name': 'kernel-variants', 'sources': files('test_variants.c') + kernel_harness}
unit_tests += {'name': 'cpu-multiply', 'sources': files('test_multiply.c') + kernel_harness, 'threaded': true}
unit_tests += {'name': 'cpu-attention', 'sources': files('test_attention.c') + kernel_harness, 'threaded': true}
unit_tests += {'name': 'cpu-rows', 'sources': files('test_rows.c') + kernel_harness, 'threaded': true}
unit_tests += {'name': 'cpu-recurrent', 'sources': files('test_recurrent.c') + kernel_harness, 'threaded': true}
unit_tests += {'name': 'pool', 'sources': files('test_pool.c'), 'threaded': true}
unit_tests += {'name': 'cpu-sparse', 'sources': files('test_sparse.c') + kernel_harness, 'threaded': true}
