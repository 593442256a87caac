sources += files(
  'connection.c',
  'digests.c',
  'download.c',
  'http.c',
  'quant.c',
  'remote.c',
  'repository.c',
  'resolve.c',
  'settings.c',
  'sha256.c',
  'small_files.c',
  'store.c',
)
