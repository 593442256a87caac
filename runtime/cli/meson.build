# What the programs share.
cli_sources = files(
  'console.c',
  'engine_flags.c',
  'flags.c',
  'text_file.c',
)
run_sources = files(
  'run.c',
  'run_flags.c',
  'run_outputs.c',
  'run_plan.c',
  'run_prompt.c',
)
pack_sources = files('pack.c')
