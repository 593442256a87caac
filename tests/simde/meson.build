# On a processor without AVX-512, the kernel suites run again with that level emulated by SIMDe. These objects come
# first, so the library's own are never linked.
if (host_machine.cpu_family() != 'x86_64' or meson.is_cross_build() or get_option('b_sanitize') != 'none'
    or cc.run('int main(void) { return __builtin_cpu_supports("avx512vnni") != 0; }').returncode() != 0)
  subdir_done()
elif not cc.has_header('simde/x86/avx512.h')
  warning('without SIMDe, the AVX-512 kernels are not tested')
  subdir_done()
endif

emulated_level = static_library('kernels-simde', simd_sources, '../../kernels/cpu/table.c',
  c_args: ['-DLEVEL_AVX512', '-DKEEP_LOOPS', '-DSIMDE_NO_NATIVE', '-DEMULATED_AVX512'],
  include_directories: root, override_options: ['optimization=1', 'debug=false'])
foreach name : ['kernel-variants', 'cpu-multiply', 'cpu-attention', 'cpu-rows', 'cpu-recurrent', 'cpu-sparse']
  program = executable('test-' + name, objects: unit_programs[name].extract_all_objects(recursive: false),
    link_whole: emulated_level, link_with: unit_support, dependencies: [internal, cmocka])
  test(name + '-simde', program, protocol: 'tap', timeout: 300, suite: 'simde', env: {'CMOCKA_MESSAGE_OUTPUT': 'TAP'})
endforeach
