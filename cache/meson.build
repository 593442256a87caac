sources += files(
  'policy.c',
  'profile.c',
  'residency.c',
)
