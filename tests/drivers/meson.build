# The demo needs this one too.
executable('demo-model', 'demo_model.c', include_directories: root)
if not get_option('tests')
  subdir_done()
endif

hub_driver = executable('hub-driver', 'hub_driver.c', dependencies: internal)
executable('text-driver', 'text_driver.c', dependencies: internal)
executable('resume-driver', 'resume_driver.c', dependencies: public)
executable('state-driver', 'state_driver.c', dependencies: public)
executable('batch-driver', 'batch_driver.c', dependencies: public)
executable('decode-driver', 'decode_driver.c', dependencies: internal)
executable('quantize-driver', 'quantize_driver.c', dependencies: internal)
executable('restrict', 'restrict.c', override_options: ['b_sanitize=none'])
shared_module('count-allocations', 'count_allocations.c', override_options: ['b_sanitize=none'])
executable('layout-driver', 'layout_driver.c', dependencies: internal)
executable('turn-driver', 'turn_driver.c', dependencies: internal)
executable('walk-driver', 'walk_driver.c', dependencies: public)
verify_driver = executable('verify-driver', 'verify_driver.c', dependencies: internal)
