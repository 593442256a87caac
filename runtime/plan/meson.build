sources += files(
  'forecast.c',
  'plan.c',
  'plan_gpu.c',
  'probe_disk.c',
  'probe_kernels.c',
  'slab_sizing.c',
)
