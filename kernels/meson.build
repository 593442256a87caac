sources += files(
  'cpu/attention.c',
  'cpu/device.c',
  'cpu/kv.c',
  'cpu/mixing.c',
  'cpu/multiply.c',
  'cpu/pool.c',
  'cpu/recurrent.c',
  'cpu/routing.c',
  'cpu/rows.c',
  'cpu/sparse_attention.c',
  'cpu/sparse_choice.c',
  'cpu/sparse_rows.c',
  'cpu/table.c',
  'cpu/transposed.c',
  'reference/groups.c',
  'reference/kernels.c',
  'reference/products.c',
  'reference/recurrent.c',
  'router.c',
  'self_test/attention_tests.c',
  'self_test/catalogue.c',
  'self_test/checks.c',
  'self_test/costs.c',
  'self_test/expert_tests.c',
  'self_test/fast_paths.c',
  'self_test/fused_tests.c',
  'self_test/graph_tests.c',
  'self_test/harness.c',
  'self_test/mixing_tests.c',
  'self_test/recurrent_tests.c',
  'self_test/row_tests.c',
  'self_test/samples.c',
  'self_test/shape_text.c',
  'self_test/timing.c',
  'types/codebooks.c',
  'types/kv_types.c',
  'types/quantize.c',
  'types/types.c',
)

# simd/ is compiled once for each level, over that level's header in x86/ or arm/.
level_flags = {
  'x86_64': {
    'avx2': ['-mavx2', '-mfma', '-mf16c'],
    'avx512': ['-mfma', '-mf16c', '-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl', '-mavx512vnni'],
  },
  'aarch64': {'neon': ['-march=armv8.2-a+dotprod']},
}
simd_sources = files(
  'simd/attention.c', 'simd/block_products.c', 'simd/codebook_products.c', 'simd/float_products.c',
  'simd/kv_codes.c', 'simd/level.c', 'simd/nvfp4_products.c', 'simd/panel.c',
  'simd/planar_products.c', 'simd/quantised_products.c', 'simd/recurrent.c', 'simd/rows.c',
  'simd/unpacked_products.c',
)
# Unrolled and instrumented, these files take minutes to compile.
loop_flags = get_option('b_sanitize') == 'none' ? [] : ['-DKEEP_LOOPS']
foreach level, flags : level_flags.get(host_machine.cpu_family(), {})
  variants += static_library('kernels-' + level, simd_sources,
    c_args: flags + loop_flags + ['-DLEVEL_' + level.to_upper()],
    include_directories: root, gnu_symbol_visibility: 'hidden', pic: true)
endforeach
subdir('cuda')
