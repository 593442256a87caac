# `simulated` is `internal` with a simulated GPU. Its objects come first, so the library's own back end is never linked.
simulated = disabler()
if meson.is_cross_build() or get_option('b_sanitize').contains('thread')
  subdir_done()
elif not add_languages('cpp', native: false, required: false)
  warning('without a C++ compiler, the CUDA kernels are not tested')
  subdir_done()
endif

simulator_sources = files('device.cpp', 'launches.cpp', 'memory.cpp', 'streams.cpp', 'threads.cpp', 'tiles.cpp')
foreach name : cuda_names
  simulator_sources += configure_file(input: 'kernel.cpp.in', output: 'kernel_' + name + '.cpp',
    configuration: {'NAME': name})
endforeach
simulator = static_library('cuda-simulator', simulator_sources,
  cpp_args: ['-DCHECK_ADDRESSES', '-fno-strict-aliasing', '-fno-exceptions', '-fno-sanitize-recover=all', '-g1',
    '-Wshadow', '-Wno-psabi'],
  include_directories: [root, include_directories('include')], override_options: ['cpp_std=c++17'])
simulated = declare_dependency(link_whole: simulator, dependencies: internal)

executable('offload-run-sim', objects: offload_run.extract_all_objects(recursive: false), link_with: common_library,
  dependencies: [simulated, dependency('libedit')])
executable('offload-bench-sim', objects: offload_bench.extract_all_objects(recursive: false), link_with: common_library,
  dependencies: simulated)
executable('offload-serve-sim', objects: offload_serve.extract_all_objects(recursive: false),
  link_with: [api_library, common_library], dependencies: [simulated, dependency('libmicrohttpd')])
executable('verify-driver-sim', objects: verify_driver.extract_all_objects(recursive: false), dependencies: simulated)
