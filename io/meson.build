# The programs use these too.
base_sources = files(
  'base/big_integer.c',
  'base/bytes.c',
  'base/disk.c',
  'base/error.c',
  'base/json.c',
  'base/kernel_files.c',
  'base/machine.c',
  'base/message_content.c',
  'base/region.c',
  'base/report.c',
)
sources += base_sources
sources += files(
  'file.c',
  'folder.c',
  'http/connection.c',
  'http/http.c',
  'mirrors.c',
  'queue/checks.c',
  'queue/queue.c',
  'queue/threads.c',
  'queue/uring.c',
  'segments.c',
)
