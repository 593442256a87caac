sources += files(
  'builtin_templates.c',
  'call_grammar.c',
  'draft.c',
  'messages.c',
  'prompt.c',
  'renderer.c',
  'reply_grammar.c',
  'request.c',
)
