sources += files(
  'error.c',
  'file.c',
  'folder.c',
  'report.c',
)
