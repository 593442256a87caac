sources += files(
  'call_arguments.c',
  'call_reader.c',
  'calls.c',
  'dialect.c',
  'dialect_table.c',
  'events.c',
  'markdown.c',
  'parser.c',
  'parser_calls.c',
  'parser_headers.c',
)
