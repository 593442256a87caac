sources += files('trace.c')
sources += files(
  'assumed.c',
  'gguf.c',
  'gguf_header.c',
  'json.c',
  'safetensors.c',
  'source.c',
  'stored_matrix.c',
  'weight_layout.c',
)
subdir('pack')
subdir('tokenizer')
subdir('jinja')
sources += files('chat.c')
subdir('reply')
subdir('grammar')
subdir('conversation')
