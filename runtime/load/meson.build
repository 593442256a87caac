sources += files(
  'describe.c',
  'downloads.c',
  'draft_source.c',
  'gpu.c',
  'identity.c',
  'pack_checks.c',
  'recovery.c',
  'residents.c',
  'rope_overrides.c',
)
