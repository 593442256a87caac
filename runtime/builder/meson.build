sources += files(
  'builder.c',
  'config.c',
  'weights.c',
)
