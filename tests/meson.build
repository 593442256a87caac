if get_option('tests')
  cmocka = dependency('cmocka', required: false, disabler: true)
  subdir('cuda_sim')
  subdir('unit')
  subdir('cuda')
  subdir('tiers')
endif
subdir('tools')
