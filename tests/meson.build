subdir('drivers')
if not get_option('tests')
  subdir_done()
endif

add_test_setup('cmocka', exe_wrapper: find_program('run_cmocka'), is_default: true)
cmocka = dependency('cmocka', version: '>= 1.1.5', required: false, disabler: true)
subdir('gpu/simulator')
subdir('unit')
subdir('simde')
subdir('gpu/kernels')
subdir('gpu/tiers')
subdir('gpu/model')
subdir('faults')
subdir('fuzz')
# All that the tests marked as threaded run.
alias_target('threaded-tests', offload_run, offload_pack, offload_serve, hub_driver, threaded_programs)
