# `simulated` is `internal` with a simulated GPU. Its objects come first, so the library's own back end is never linked.
simulated = disabler()
if meson.is_cross_build() or get_option('b_sanitize').contains('thread')
  subdir_done()
elif not add_languages('cpp', native: false, required: false)
  warning('without a C++ compiler, the CUDA kernels are not tested')
  subdir_done()
endif

# The kernels and the card are apart from the runtime, since tests/gpu/model/ has a runtime of its own.
simulator_sources = files('device.cpp', 'graphs.cpp', 'instructions.cpp', 'threads.cpp', 'tiles.cpp')
foreach name : cuda_names
  simulator_sources += configure_file(input: 'kernel.cpp.in', output: 'kernel_' + name.underscorify() + '.cpp',
    configuration: {'NAME': name})
endforeach
simulator_flags = ['-DCHECK_ADDRESSES', '-fno-strict-aliasing', '-fno-exceptions', '-fno-sanitize-recover=all', '-g1',
  '-Wshadow', '-Wno-psabi']
simulator_includes = [root, include_directories('include')]
simulated_kernels = static_library('cuda-simulator', simulator_sources,
  cpp_args: simulator_flags, include_directories: simulator_includes, override_options: ['cpp_std=c++17'])
simulated_runtime = static_library('cuda-simulator-runtime', 'launches.cpp', 'memory.cpp', 'streams.cpp',
  cpp_args: simulator_flags, include_directories: simulator_includes, override_options: ['cpp_std=c++17'])
simulated = declare_dependency(link_whole: [simulated_kernels, simulated_runtime], dependencies: internal)

executable('offload-run-sim', objects: offload_run.extract_all_objects(recursive: false), link_with: common_library,
  dependencies: [simulated, dependency('libedit')])
executable('offload-bench-sim', objects: offload_bench.extract_all_objects(recursive: false), link_with: common_library,
  dependencies: simulated)
executable('offload-serve-sim', objects: offload_serve.extract_all_objects(recursive: false),
  link_with: [api_library, common_library], dependencies: [simulated, dependency('libmicrohttpd')])
executable('head-driver-sim', objects: head_driver.extract_all_objects(recursive: false), dependencies: simulated)
executable('verify-driver-sim', objects: verify_driver.extract_all_objects(recursive: false), dependencies: simulated)
