sources += files('index.c', 'output.c', 'read.c', 'verify.c')
