sources += files(
  'jinja.c', 'lexer.c', 'parse_expression.c', 'parse_statement.c', 'evaluate.c', 'execute.c',
  'access.c', 'convert.c', 'format.c', 'operators.c', 'print.c', 'run.c', 'text.c', 'value.c',
  'filters.c', 'globals.c', 'methods.c', 'sequence_filters.c', 'string_methods.c', 'tests.c')
