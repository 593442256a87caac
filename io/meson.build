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
  'running_checksum.c',
  'segments.c',
)
subdir('hub')
