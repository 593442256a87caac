/* offload-bench: finds the command that the first argument names, and runs it. */
#include <stdio.h>
#include <string.h>

#include "bench/commands.h"
#include "io/base/basics.h"

static const struct {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *summary;
} COMMANDS[] = {
    {"hits", bench_hits, "compare cache sizes and eviction policies on a recorded run"},
    {"kernels", bench_kernels, "compare the CPU kernels' speed with what the RAM and cores allow"},
    {"gpu", bench_gpu, "compare the GPU kernels' speed with its memory bandwidth"},
    {"disk", bench_disk, "measure how fast a disk reads, at random or as a recorded run did"},
    {"speed", bench_speed, "time prompt processing and generation, and show where a token's time goes"},
    {"turns", bench_turns, "time a long prompt and the shorter turns after it"},
    {"perplexity", bench_perplexity, "measure what a quantisation or KV cache type costs in quality"},
    {"quality", bench_quality, "compare --prefer-cached or --kv-bits with the exact model, token by token"},
};

static void print_usage(FILE *out) {
    fputs("Usage: offload-bench COMMAND [ARGUMENT]...\n\nCommands:\n", out);
    for (size_t i = 0; i < COUNT_OF(COMMANDS); i++)
        fprintf(out, "  %-11s %s\n", COMMANDS[i].name, COMMANDS[i].summary);
    fputs("\n'offload-bench COMMAND --help' describes one; --version prints the version.\n"
          "\nExamples:\n"
          "  offload-bench hits run.trace --slots 10%,25%,2G --svg hits.svg\n"
          "  offload-bench disk model.gguf\n"
          "  offload-bench speed -m model.gguf -f prompt.txt --mem 4G\n",
          out);
}

static int run(int argc, char **argv) {
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0) {
        print_usage(stdout);
        return EXIT_DONE;
    }
    if (strcmp(argv[1], "--version") == 0) {
        puts("offload-bench " OFFLOAD_VERSION);
        return EXIT_DONE;
    }
    for (size_t i = 0; i < COUNT_OF(COMMANDS); i++)
        if (strcmp(argv[1], COMMANDS[i].name) == 0)
            return COMMANDS[i].run(argc - 1, argv + 1);
    fprintf(stderr, "offload-bench: there is no command '%s'; --help lists them\n", argv[1]);
    return EXIT_USAGE;
}

int main(int argc, char **argv) {
    console_start("offload-bench");
    int status = run(argc, argv);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        perror("offload-bench: cannot write the output");
        return EXIT_FAILED;
    }
    return status;
}
