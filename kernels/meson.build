sources += files(
  'cpu/attention.c',
  'cpu/device.c',
  'cpu/kv.c',
  'cpu/multiply.c',
  'cpu/rows.c',
  'pool.c',
  'reference/kernels.c',
  'reference/products.c',
  'table.c',
  'types.c',
)
