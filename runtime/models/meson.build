sources += files(
  'decoder.c',
  'families.c',
  'granitemoe.c',
  'llama.c',
  'mixtral.c',
  'olmoe.c',
  'qwen2_moe.c',
  'qwen3_moe.c',
)
