subdir('tools')
if not get_option('tests')
  subdir_done()
endif

cmocka = dependency('cmocka', required: false, disabler: true)
subdir('cuda_sim')
subdir('unit')
subdir('simde')
subdir('cuda')
subdir('tiers')
subdir('faults')
subdir('fuzz')
# All that the tests marked as threaded run.
alias_target('threaded-tests', offload_run, offload_pack, offload_serve, hub_driver, threaded_programs)
