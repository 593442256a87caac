sources += files(
  'alternatives.c',
  'forecast.c',
  'hit_curves.c',
  'hit_rate.c',
  'modelled_gpu.c',
  'plan.c',
  'plan_gpu.c',
  'planner.c',
  'probe_disk.c',
  'probe_kernels.c',
  'slab_sizing.c',
  'trace_replay.c',
)
