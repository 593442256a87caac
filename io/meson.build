sources += files(
  'error.c',
  'file.c',
  'folder.c',
  'machine.c',
  'report.c',
)
subdir('hub')
