sources += files(
  'api.c',
  'batch.c',
  'contents.c',
  'digests.c',
  'gaps.c',
  'journal.c',
  'layout.c',
  'packer.c',
)
