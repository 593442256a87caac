sources += files(
  'attention.c',
  'embedding.c',
  'experts.c',
  'head.c',
  'kv_state.c',
  'mlp.c',
  'moe.c',
  'norm.c',
  'residual.c',
  'rope.c',
)
