# What the programs share.
cli_sources = big_integer_source + files(
  'console.c',
  'engine_flags.c',
  'flags.c',
  'output_file.c',
  'sampling_flags.c',
  'text_file.c',
)
run_sources = files(
  'line_editor.c',
  'run.c',
  'run_chat.c',
  'run_flags.c',
  'run_outputs.c',
  'run_plan.c',
  'run_prompt.c',
  'run_reply.c',
  'run_self_test.c',
  'run_statistics.c',
)
thinking_sources = files('thinking_flags.c') # needs jansson
pack_sources = files('pack.c')
