bench_sources = files(
  'hits.c',
  'hits_belady.c',
  'hits_replay.c',
  'hits_svg.c',
  'hits_table.c',
  'kernels.c',
  'kernels_timing.c',
  'main.c',
  'samples.c',
)
