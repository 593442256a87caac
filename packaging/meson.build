# Man pages and completion come from each program's --help, so they cannot fall behind it.
programs = [
  [offload_run, 'run a Mixture-of-Experts language model that is larger than memory'],
  [offload_serve, 'serve a language model to OpenAI and Anthropic clients'],
  [offload_pack, 'turn a language model into one checksummed file'],
  [offload_bench, 'measure hit rates, disks, kernels and speed'],
]
completions = get_option('datadir') / 'bash-completion/completions'
man_page = find_program('man-page')
can_run_programs = not meson.is_cross_build() and get_option('b_sanitize') == 'none'
foreach program : programs
  name = program[0].name()
  install_data('completion.bash', install_dir: completions, rename: name)
  if can_run_programs
    custom_target(output: name + '.1', command: [man_page, program], capture: true,
      install: true, install_dir: get_option('mandir') / 'man1')
  endif
endforeach

documents = get_option('datadir') / 'doc/offload'
install_data('../README.md', '../CHANGELOG.md', '../LICENSE', install_dir: documents)
install_subdir('../docs', install_dir: documents)
