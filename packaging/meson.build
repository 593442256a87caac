# Man pages and completion come from each program's --help, so they cannot fall behind it.
completions = get_option('datadir') / 'bash-completion/completions'
man_page = find_program('man-page')
can_run_programs = not meson.is_cross_build() and get_option('b_sanitize') == 'none'
foreach name, about : programs
  install_data('completion.bash', install_dir: completions, rename: name)
  if can_run_programs
    custom_target(output: name + '.1', command: [man_page, about['program'], about['summary']], capture: true,
      install: true, install_dir: get_option('mandir') / 'man1')
  endif
endforeach

documents = get_option('datadir') / 'doc/offload'
install_data('../README.md', '../LICENSE', install_dir: documents)
install_subdir('../docs', install_dir: documents)
