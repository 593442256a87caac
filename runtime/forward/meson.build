sources += files(
  'executor.c',
  'network.c',
  'pass.c',
  'quantised_router.c',
  'rollback.c',
  'scratch.c',
  'scratch_plan.c',
)
