sources += files(
  'added.c', 'bpe.c', 'bytes.c', 'decode.c', 'encode.c', 'normalise.c', 'pattern.c', 'presets.c', 'split.c',
  'vocabulary.c',
  'from_folder.c', 'from_gguf.c', 'from_json.c', 'from_tiktoken.c')
