if get_option('tests')
  cmocka = dependency('cmocka', required: false, disabler: true)
  subdir('cuda_sim')
  subdir('unit')
  subdir('simde')
  subdir('cuda')
  subdir('tiers')
endif
subdir('tools')
subdir('faults')
subdir('fuzz')

# All that the tests marked as threaded run.
if get_option('tests')
  alias_target('threaded-tests', offload_run, offload_serve, hub_driver, threaded_programs)
endif
