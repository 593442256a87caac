fuzz_sources = [api_sources, cli_sources, files('api_target.c', 'model_targets.c', 'support.c', 'text_targets.c')]
executable('fuzz-replay', 'replay.c', fuzz_sources, dependencies: internal)
if '-fsanitize=fuzzer-no-link' in get_option('c_args')
  executable('fuzzer', 'fuzzer.c', fuzz_sources, dependencies: internal, link_args: '-fsanitize=fuzzer')
endif
