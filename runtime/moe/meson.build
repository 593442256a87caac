sources += files(
  'choices.c',
  'expert_run.c',
  'experts.c',
  'look_ahead.c',
  'moe.c',
  'routing.c',
  'spot_check.c',
)
