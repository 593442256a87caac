common_sources = files(
  'common/console.c',
  'common/engine_flags.c',
  'common/flags.c',
  'common/llama_flag_table.c',
  'common/llama_flags.c',
  'common/output_file.c',
  'common/plan.c',
  'common/plan_text.c',
  'common/sampling_flags.c',
  'common/text_file.c',
  'common/thinking_flags.c',
  'common/trace_output.c',
  'common/unnamed_file.c',
)
run_sources = files(
  'run/chat.c',
  'run/downloads.c',
  'run/flags.c',
  'run/keyboard.c',
  'run/line_editor.c',
  'run/outputs.c',
  'run/prompt.c',
  'run/reply.c',
  'run/run.c',
  'run/self_test.c',
  'run/statistics.c',
)
pack_sources = files(
  'pack/pack.c',
)
subdir('serve')
