sources += files(
  'choices.c',
  'cpu_executor.c',
  'expert_batch.c',
  'experts.c',
  'gpu_executor.c',
  'look_ahead.c',
  'moe.c',
  'moe_recorded.c',
  'preferred_routing.c',
  'routing.c',
  'spot_check.c',
)
