# The simulator compiles these too.
cuda_names = [
  'attention',
  'attention_tiles',
  'card',
  'choice',
  'fused/chain',
  'fused/layer_steps',
  'gemm',
  'gemv',
  'gpu',
  'graph/recording',
  'graph/slot_experts',
  'kv',
  'mma/int8_gemm',
  'mma/register_attention',
  'multiply',
  'queues',
  'recurrent',
  'routing',
  'rows',
  'sparse_rows',
  'transfers',
]

cuda_option = get_option('cuda').disable_auto_if(meson.is_cross_build())
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', '/opt/cuda/bin/nvcc', required: cuda_option)
has_cuda = nvcc.found()
if has_cuda
  nvcc_release = run_command(nvcc, '--version', check: true).stdout().split('release ')[1].split(',')[0]
  toolkit = import('fs').parent(nvcc.full_path()) / '..'
  # Not dependency('cuda'), which links the shared runtime even when asked for the static one.
  cudart = cc.find_library('cudart_static', dirs: [toolkit / 'lib64', toolkit / 'lib'], required: cuda_option)
  has_cuda = cuda_option.require(cudart.found() and nvcc_release.version_compare('>= 12'),
    error_message: 'CUDA 12 or newer is needed, and nvcc is ' + nvcc_release).allowed()
endif
summary('CUDA', has_cuda, bool_yn: true)
if not has_cuda
  sources += files('absent.c')
  subdir_done()
endif

# Code for sm_X0 runs on all of generation X, but only sm_86 code uses the wider float units of 8.6 and 8.9. All
# but sm_75, which lacks BF16, are assembled from one PTX, and that is kept for cards newer than nvcc.
targets = []
foreach target : run_command(nvcc, '--list-gpu-code', check: true).stdout().split()
  if target == 'sm_86' or (target.endswith('0') and target.substring(3).to_int() >= 80)
    targets += target
  endif
endforeach
nvcc_flags = [
  '-gencode', 'arch=compute_75,code=sm_75',
  '-gencode', 'arch=compute_80,code=[@0@,compute_80]'.format(','.join(targets)),
  '-std=c++17', '-O2', '--extended-lambda', '-I', meson.project_source_root(),
  '-Xfatbin', '-compress-all', '-Xptxas', '--warn-on-spills,--warn-on-local-memory-usage',
  # Without exceptions and guarded statics, nothing needs the C++ library.
  '-Xcompiler', '-fPIC,-fvisibility=hidden,-fno-exceptions,-fno-threadsafe-statics,-Wall',
]
if get_option('werror')
  nvcc_flags += ['-Werror', 'all-warnings', '-Xptxas', '--warning-as-error']
endif

# Meson's own support for CUDA misses changes to headers.
foreach name : cuda_names
  sources += custom_target(input: name + '.cu', output: name.underscorify() + '.o', depfile: name.underscorify() + '.d',
    command: [nvcc, nvcc_flags, '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'])
endforeach
sources += files('driver.c')
libraries += [cudart, cc.find_library('dl'), cc.find_library('rt')]
