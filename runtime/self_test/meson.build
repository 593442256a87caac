sources += files(
  'expert_copy.c',
  'model_test.c',
  'record.c',
  'report.c',
)
