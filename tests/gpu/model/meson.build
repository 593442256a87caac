# The driver of bench/gpu-model. The linker sends the library's calls of these functions to host.c and work.cpp.
if is_disabler(simulated)
  subdir_done()
endif
wraps = []
foreach name : ['clock_gettime', 'cpu_device_create', 'gpu_open', 'machine_available_memory', 'memory_watch_start',
    'model_test_gpu', 'process_peak_resident_bytes', 'process_resident_bytes', 'region_map', 'region_populate',
    'uring_backend_create']
  wraps += '-Wl,--wrap=' + name
endforeach
modelled_machine = static_library('modelled-machine', 'host.c', 'routes.c', 'runtime.cpp', 'token.cpp', 'work.cpp',
  cpp_args: simulator_flags, include_directories: simulator_includes, override_options: ['cpp_std=c++17'],
  dependencies: libraries)
modelled = declare_dependency(link_whole: [modelled_machine, simulated_kernels], link_args: wraps, dependencies: internal)
executable('gpu-model-driver', 'driver.c', dependencies: modelled)
test('gpu-model', executable('gpu-model-test', 'test_token.c', link_with: unit_support, dependencies: [modelled, cmocka]),
  suite: 'unit', protocol: 'tap', env: {'CMOCKA_MESSAGE_OUTPUT': 'TAP'})
