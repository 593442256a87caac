fuzz_targets = declare_dependency(sources: ['api_target.c', 'model_targets.c', 'support.c', 'text_targets.c'],
  link_with: [api_library, common_library], dependencies: internal)
executable('fuzz-replay', 'replay.c', dependencies: fuzz_targets)
if '-fsanitize=fuzzer-no-link' in get_option('c_args')
  executable('fuzzer', 'fuzzer.c', dependencies: fuzz_targets, link_args: '-fsanitize=fuzzer')
endif
