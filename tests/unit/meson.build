# Each folder adds to `unit_tests`: a name, its sources, whether it starts threads, and whether it reads
# ../shared. Only a test that says so is told where the source is, so no other can find that folder.
unit_tests = []
subdir('io')
subdir('hub')
subdir('kernels')
subdir('formats')
subdir('text')
subdir('cache')
subdir('runtime')
subdir('server')

unit_support = static_library('unit-support', 'support.c', 'kernels/harness.c',
  dependencies: [internal, cmocka])
unit_programs = {}
threaded_programs = []
foreach unit : unit_tests
  program = executable('test-' + unit['name'], unit['sources'],
    link_with: [unit_support, api_library, common_library], dependencies: [internal, cmocka])
  unit_programs += {unit['name']: program}
  threaded_programs += unit.get('threaded', false) ? [program] : []
  suites = unit.get('threaded', false) ? ['unit', 'threaded'] : ['unit']
  variables = {'CMOCKA_MESSAGE_OUTPUT': 'TAP'}
  if unit.get('reference', false)
    suites += 'reference'
    variables += {'OFFLOAD_SOURCE': meson.project_source_root()}
  endif
  test(unit['name'], program, protocol: 'tap', timeout: 300, suite: suites, env: variables)
endforeach
