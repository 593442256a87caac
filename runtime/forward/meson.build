sources += files(
  'executor.c',
  'network.c',
  'pass.c',
  'pieces.c',
  'quantised_router.c',
  'recording.c',
  'rollback.c',
  'scratch.c',
  'scratch_plan.c',
)
