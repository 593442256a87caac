sources += files(
  'api.c',
  'batch.c',
  'contents.c',
  'digests.c',
  'journal.c',
  'layout.c',
  'packer.c',
  'reading.c',
)
