project('offload', 'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>= 0.61',
  default_options: ['c_std=c11', 'buildtype=debugoptimized', 'warning_level=2'])

cc = meson.get_compiler('c')
# Contraction stays off so that a kernel's rounding is what its source says, in every loop shape.
add_project_arguments('-D_GNU_SOURCE', '-D_FILE_OFFSET_BITS=64', '-ffp-contract=off', '-fno-math-errno',
  '-Wshadow', '-Wvla', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wformat=2',
  '-Wno-psabi', # cache/policy/lanes.h passes wide vectors, but only to functions that are always inlined
  '-DOFFLOAD_VERSION="@0@"'.format(meson.project_version()), language: 'c')
root = include_directories('.')

# Ubuntu 22.04 meets every least version in this file.
libraries = [
  dependency('threads'),
  cc.find_library('m'),
  dependency('liburing', version: '>= 2.0'),
  dependency('libcurl', version: '>= 7.81'),
  dependency('jansson', version: '>= 2.13'),
  dependency('libpcre2-8', version: '>= 10.37'),
  dependency('libutf8proc', version: '>= 2.4'), # Debian's pkg-config file gives the ABI's version, which is lower
  dependency('libzstd', version: '>= 1.4.8'),
  dependency('libxxhash', version: '>= 0.8.1'),
  dependency('nettle', version: '>= 3.6'),
]

# Distributions build libxxhash for SSE2; some add entry points that choose AVX2 or AVX-512 at run time.
if cc.has_header('xxh_x86dispatch.h') and cc.has_function('XXH3_64bits_dispatch', dependencies: libraries)
  add_project_arguments('-DHAVE_XXH3_DISPATCH', language: 'c')
endif

# Each folder adds its files to `sources`, and to `variants` any that need flags of their own.
sources = []
variants = []
subdir('io')
subdir('kernels')
subdir('formats')
subdir('cache')
subdir('runtime')

internal_library = static_library('offload-internal', sources,
  include_directories: root, dependencies: libraries, link_whole: variants,
  gnu_symbol_visibility: 'hidden', pic: true)
internal = declare_dependency(link_with: internal_library, include_directories: root, dependencies: libraries)

# Everything but the functions of offload.h is hidden.
public_library = shared_library('offload', link_whole: internal_library, dependencies: libraries,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'runtime/exports.map',
  link_depends: 'runtime/exports.map', version: meson.project_version(), soversion: 0, install: true)
public = declare_dependency(link_with: public_library, include_directories: root)
install_headers('runtime/offload.h')
import('pkgconfig').generate(name: 'offload', libraries: ['-L${libdir}', '-loffload'],
  description: 'Runs Mixture-of-Experts language models that are larger than memory')

# Installed programs find the library relative to themselves, so that a prefix can be moved.
library_path = '$ORIGIN'
foreach folder : get_option('bindir').split('/')
  library_path = library_path / '..'
endforeach
library_path = library_path / get_option('libdir')

subdir('bench')
common_library = static_library('programs-common', base_sources, common_sources,
  include_directories: root, dependencies: libraries)
api_library = static_library('api', api_sources, include_directories: root, dependencies: libraries)
# Programs are declared here so that they land at the top of the build folder.
offload_run = executable('offload-run', run_sources, link_with: common_library,
  dependencies: [public, dependency('jansson'), dependency('libedit', version: '>= 3.1')], install: true, install_rpath: library_path)
offload_pack = executable('offload-pack', pack_sources, link_with: common_library, dependencies: [public, dependency('jansson')],
  install: true, install_rpath: library_path)
offload_serve = executable('offload-serve', serve_sources, link_with: [api_library, common_library],
  dependencies: [public, dependency('jansson'), dependency('libmicrohttpd', version: '>= 0.9.75'), dependency('libxxhash'), dependency('nettle'),
    dependency('threads'), cc.find_library('m')],
  install: true, install_rpath: library_path)
offload_bench = executable('offload-bench', bench_sources, link_with: common_library, dependencies: internal,
  install: true)
subdir('packaging')
subdir('tests')
