sources += files(
  'constraint.c',
  'turn.c',
)
