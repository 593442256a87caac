/* The subcommands of offload-bench. Each gets its own name as argv[0], answers --help, and returns
 * the exit status. */
#ifndef BENCH_COMMANDS_H
#define BENCH_COMMANDS_H

#include "runtime/programs/common/console.h"

int bench_disk(int argc, char **argv);
int bench_gpu(int argc, char **argv);
int bench_hits(int argc, char **argv);
int bench_kernels(int argc, char **argv);
int bench_perplexity(int argc, char **argv);
int bench_quality(int argc, char **argv);
int bench_speed(int argc, char **argv);
int bench_turns(int argc, char **argv);

#endif
