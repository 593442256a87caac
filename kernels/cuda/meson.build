# The simulator compiles these too.
cuda_names = [
  'attention',
  'attention_tiles',
  'choice',
  'gemm',
  'gemv',
  'gpu',
  'kv',
  'multiply',
  'queues',
  'recurrent',
  'rows',
  'sparse_rows',
  'transfers',
]

sources += files('absent.c')
