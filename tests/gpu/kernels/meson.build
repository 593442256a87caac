# The same tests run in the simulator, in both of its orders, and on a GPU if there is one.
cuda_tests = static_library('cuda-tests', 'pipeline.c', 'test_attention.c', 'test_fusion.c', 'test_graphs.c',
  'test_multiply.c', 'test_queues.c', 'test_register_attention.c',
  'test_recurrent.c', 'test_routing.c', 'test_rows.c', 'test_sparse.c', 'suites.c',
  include_directories: root, dependencies: cmocka)

program = executable('test-cuda-sim', 'simulated.c', 'test_faults.c',
  link_with: [cuda_tests, unit_support], dependencies: [simulated, cmocka])
foreach order, number : {'forwards': '0', 'reversed': '1'}
  test('cuda-sim-' + order, program, suite: 'cuda-sim', protocol: 'tap', timeout: 600,
    env: {'CMOCKA_MESSAGE_OUTPUT': 'TAP', 'CUDA_SIM_ORDER': number})
endforeach

program = executable('test-cuda', 'hardware.c', link_with: [cuda_tests, unit_support], dependencies: [internal, cmocka])
test('cuda', program, suite: 'cuda', protocol: 'tap', timeout: 600, env: {'CMOCKA_MESSAGE_OUTPUT': 'TAP'})
