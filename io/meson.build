sources += files(
  'error.c',
  'file.c',
  'folder.c',
  'machine.c',
  'queue.c',
  'queue_threads.c',
  'queue_uring.c',
  'region.c',
  'report.c',
)
subdir('hub')
