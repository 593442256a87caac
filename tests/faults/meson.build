# These stand in for functions of the C library, which a sanitizer does too.
shared_module('bad-disk', 'bad_disk.c', override_options: ['b_sanitize=none'], include_directories: root)
shared_module('slow-saves', 'slow_saves.c', override_options: ['b_sanitize=none'])
if get_option('b_sanitize') == 'none'
  executable('allocation-driver', 'allocation_driver.c', 'allocator.c', dependencies: public, export_dynamic: true)
  shared_module('refusal', 'refusal.c', 'allocator.c', include_directories: root,
    dependencies: cc.find_library('dl', required: false))
endif
