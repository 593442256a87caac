# These run in the simulator, and on a GPU if there is one.
environment = {'CMOCKA_MESSAGE_OUTPUT': 'TAP', 'OFFLOAD_SOURCE': meson.project_source_root()}
simulated_programs = {}
steady_cpu = declare_dependency(link_args: '-Wl,--wrap=vram_cache_end_share',
  link_whole: static_library('steady-cpu', 'steady_cpu.c', include_directories: root, dependencies: libraries))
repeatable_host = declare_dependency(
  link_args: ['-Wl,--wrap=clock_gettime', '-Wl,--wrap=memory_watch_start', '-Wl,--wrap=uring_backend_create'],
  link_whole: static_library('repeatable-host', 'repeatable_host.c', include_directories: root, dependencies: libraries))
# Those that use fixture.c read its models from ../shared, so ./bootstrap test-references runs them.
extra_suites = {}
foreach name, files : {
  'families': ['test_families.c', 'fixture.c'],
  'devices': ['test_devices.c', 'fixture.c'],
  'graphs': ['test_graphs.c', 'fixture.c'],
  'self-test': ['test_self_test.c', 'fixture.c'],
  'recovery': ['test_recovery.c', 'fixture.c'],
  'vram-cache': ['test_vram_cache.c', '../../unit/cache/rig.c'],
}
  extra_suites += {name: files.contains('fixture.c') ? ['reference'] : []}
  objects = static_library(name + '-tests', files, include_directories: root, dependencies: [libraries, cmocka])
  simulated_programs += {name: executable('test-' + name + '-sim', link_whole: objects, link_with: unit_support,
    dependencies: [steady_cpu, repeatable_host, simulated, cmocka])}
  program = executable('test-' + name, link_whole: objects, link_with: unit_support,
    dependencies: [steady_cpu, internal, cmocka])
  test(name, program, suite: ['cuda'] + extra_suites[name], protocol: 'tap', timeout: 600, env: environment)
endforeach

# A program, the simulator's order, and a pattern for the tests. Families differ in their kernels but not in
# their streams, so a few stand for all in the second order. A sanitizer, being slow, gets only some runs.
runs = [
  ['vram-cache', 'forwards', []],
  ['vram-cache', 'reversed', []],
  ['graphs', 'reversed', []],
  ['families', 'reversed', ['split *']],
  ['families', 'reversed', ['whole qwen3_moe*']],
]
if get_option('b_sanitize') == 'none'
  runs += [
    ['devices', 'forwards', []],
    ['devices', 'reversed', []],
    ['self-test', 'reversed', []],
    ['recovery', 'forwards', []],
    ['graphs', 'forwards', []],
    ['families', 'forwards', ['whole *']],
  ]
endif
foreach run : runs
  test(' '.join([run[0] + '-' + run[1]] + run[2]), simulated_programs[run[0]], args: run[2],
    suite: ['cuda-sim'] + extra_suites[run[0]], protocol: 'tap', timeout: 600,
    env: environment + {'CUDA_SIM_ORDER': run[1] == 'reversed' ? '1' : '0'})
endforeach
