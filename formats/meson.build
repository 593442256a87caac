sources += files(
  'assumed.c',
  'chat.c',
  'gguf.c',
  'gguf_header.c',
  'json.c',
  'safetensors.c',
  'source.c',
  'stored_matrix.c',
  'trace.c',
  'weight_layout.c',
)
subdir('pack')
subdir('tokenizer')
subdir('jinja')
subdir('reply')
subdir('grammar')
subdir('conversation')
