sources += files(
  'constraint.c',
  'sampler.c',
)
