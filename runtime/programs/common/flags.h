/* Command-line flags from tables, which also give --help. The last of a repeated flag wins. */
#ifndef RUNTIME_PROGRAMS_COMMON_FLAGS_H
#define RUNTIME_PROGRAMS_COMMON_FLAGS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>

typedef struct Flag Flag;

/* Stores the value at `to`. Returns NULL, what the flag takes instead, or flag_no_memory. */
typedef const char *FlagParser(const Flag *flag, const char *text, void *to);
extern const char flag_no_memory[];

struct Flag {
    const char *names; /* "-m, --model" */
    const char *value; /* its name in the help, or the choices joined by '|'; NULL for a switch */
    FlagParser *parse; /* NULL for a flag of llama.cpp's that is refused, with `help` as the advice */
    size_t offset;     /* in the table's struct */
    const char *help;  /* NULL leaves it out of the help */
};

typedef struct {
    const char *title;
    const Flag *flags; /* ends with a zeroed one */
    void *values;
} FlagTable;

/* An optional number. */
typedef struct {
    bool given;
    double value;
} FlagNumber;

FlagParser flag_switch;   /* bool */
FlagParser flag_ignored;  /* nothing */
FlagParser flag_text;     /* const char * */
FlagParser flag_word;     /* const char *, one of the choices */
FlagParser flag_choice;   /* an enum: the index among the choices */
FlagParser flag_count;    /* uint32_t */
FlagParser flag_positive; /* the same, from 1 */
FlagParser flag_size;     /* uint64_t, from 512M, 4G, 4GiB or 1.5g */
FlagParser flag_number;   /* FlagNumber */

/* For the parser of a flag that may be repeated. The list ends with NULL. False if it has `most` already. */
bool flag_append(const char **list, size_t most, const char *text);

/* Room for the arguments that are no flags. */
typedef struct {
    const char **list;
    size_t most;
} Operands;

#define NO_OPERANDS ((Operands){0})

/* Returns an exit status, having said what is wrong. */
int flags_parse(int argc, char **argv, const FlagTable *tables, size_t count, Operands operands);
void flags_print_help(FILE *out, const FlagTable *tables, size_t count);

#endif
