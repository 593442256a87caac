big_integer_source = files('big_integer.c') # the programs need it too
sources += big_integer_source
sources += files(
  'copies.c',
  'error.c',
  'file.c',
  'folder.c',
  'json_load.c',
  'machine.c',
  'queue.c',
  'queue_checks.c',
  'queue_threads.c',
  'queue_uring.c',
  'region.c',
  'report.c',
  'segments.c',
)
subdir('hub')
