sources += files(
  'builder.c',
  'config.c',
  'missing.c',
  'weights.c',
)
