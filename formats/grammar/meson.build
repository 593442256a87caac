sources += files(
  'conjunction.c',
  'grammar.c',
  'matcher.c',
  'scalars.c',
  'schema.c',
  'schema_fit.c',
  'schema_types.c',
  'trie.c',
)
