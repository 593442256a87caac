sources += files(
  'constraint.c',
  'copy_draft.c',
  'head_draft.c',
  'reply.c',
  'sampler.c',
)
