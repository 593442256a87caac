sources += files(
  'calls.c',
  'dialect.c',
  'events.c',
  'parser.c',
)
