sources += files(
  'attention.c',
  'embedding.c',
  'expert_run.c',
  'experts.c',
  'head.c',
  'kv_state.c',
  'mlp.c',
  'moe.c',
  'norm.c',
  'residual.c',
  'rope.c',
)
