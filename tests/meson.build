cmocka = dependency('cmocka', required: false, disabler: true)
subdir('unit')
subdir('tools')
