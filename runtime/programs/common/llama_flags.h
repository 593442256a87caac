/* Lets offload-run and offload-serve take the command lines and LLAMA_ARG_ variables of llama.cpp.
 * llama_flag_table.c says what becomes of each flag, and llama_flags.c carries that out. */
#ifndef RUNTIME_PROGRAMS_COMMON_LLAMA_FLAGS_H
#define RUNTIME_PROGRAMS_COMMON_LLAMA_FLAGS_H

#include "runtime/programs/common/flags.h"

typedef enum { LLAMA_BOTH, LLAMA_CLI, LLAMA_SERVER } LlamaProgram;

/* Parses as flags_parse does, for the program that stands in for LLAMA_CLI or LLAMA_SERVER. A name in the
 * program's own tables always has its own meaning. Returns an exit status, having said what is wrong. */
int llama_flags_parse(int argc, char **argv, const FlagTable *tables, size_t count, LlamaProgram program);

typedef enum {
    LLAMA_MAPPED,  /* It is passed to one of our flags. */
    LLAMA_DEFAULT, /* It asks for what always happens here. */
    LLAMA_IGNORED, /* It cannot change the answer, so it is only named in a note. */
    LLAMA_REFUSED, /* It would change the answer, and is not implemented. */
    /* These need more than a new name. */
    LLAMA_KEY_TYPE,
    LLAMA_VALUE_TYPE,
    LLAMA_HF_FILE,
    LLAMA_HF_TOKEN,
    LLAMA_OFFLINE,
    LLAMA_ORIGINS,
    LLAMA_DRAFT_MODEL,
} LlamaTreatment;

/* Marks a flag that was a switch in older versions of llama.cpp, and takes a value in newer ones. */
enum { LLAMA_OPTIONAL_VALUE = -1 };

typedef struct {
    const char *names; /* separated by spaces */
    LlamaTreatment treatment;
    int values;           /* how many arguments follow it, or LLAMA_OPTIONAL_VALUE */
    LlamaProgram program; /* that has the flag */
    const char *variable; /* what follows LLAMA_ARG_ in the name of its variable, or NULL */
    const char *ours;     /* the flag that it is passed to, or NULL */
    const char *advice;   /* for a flag that is refused */
    const char *harmless; /* values that turn a refused feature off, separated by spaces; or NULL */
} LlamaFlag;

/* The table ends with a zeroed row. */
extern const LlamaFlag llama_flag_table[];

#endif
