sources += files(
  'network.c',
  'pass.c',
  'quantised_router.c',
)
