project('offload', 'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>= 0.61',
  default_options: ['c_std=c11', 'buildtype=debugoptimized', 'warning_level=2'])

cc = meson.get_compiler('c')
# Contraction stays off so that a kernel's rounding is what its source says, in every loop shape.
add_project_arguments('-D_GNU_SOURCE', '-D_FILE_OFFSET_BITS=64', '-ffp-contract=off', '-fno-math-errno',
  '-Wshadow', '-Wvla', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wformat=2',
  '-DOFFLOAD_VERSION="@0@"'.format(meson.project_version()), language: 'c')
root = include_directories('.')

libraries = [
  dependency('threads'),
  cc.find_library('m'),
  dependency('liburing'),
  dependency('libcurl'),
  dependency('jansson'),
  dependency('libpcre2-8'),
  dependency('libutf8proc'),
  dependency('libzstd'),
  dependency('libxxhash'),
]

# Each folder adds its files to `sources`, and to `variants` any that need flags of their own.
sources = []
variants = []
subdir('io')
subdir('kernels')
subdir('formats')
subdir('cache')

internal_library = static_library('offload-internal', sources,
  include_directories: root, dependencies: libraries, link_whole: variants,
  gnu_symbol_visibility: 'hidden', pic: true)
internal = declare_dependency(link_with: internal_library, include_directories: root, dependencies: libraries)

subdir('bench')
# Programs are declared here so that they land at the top of the build folder.
offload_bench = executable('offload-bench', bench_sources, dependencies: internal, install: true)
subdir('tests')
