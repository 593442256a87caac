/* Parses command-line flags from tables, which also give --help. The last of a repeated flag wins. */
#ifndef RUNTIME_PROGRAMS_COMMON_FLAGS_H
#define RUNTIME_PROGRAMS_COMMON_FLAGS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>

typedef struct Flag Flag;

/* Stores the value at `to` and returns NULL. For a wrong value it returns what the flag takes instead, such
 * as "a number", or else flag_no_memory. */
typedef const char *FlagParser(const Flag *flag, const char *text, void *to);
extern const char flag_no_memory[];

struct Flag {
    const char *names; /* "-m, --model" */
    const char *value; /* its name in the help, or the choices joined by '|'; NULL for a switch */
    FlagParser *parse;
    size_t offset;    /* in the table's struct */
    const char *help; /* NULL leaves it out of the help */
};

typedef struct {
    const char *title;
    const Flag *flags; /* ends with a zeroed one */
    void *values;
} FlagTable;

/* A number that the user may have left out. */
typedef struct {
    bool given;
    double value;
} FlagNumber;

/* The common parsers, each with the type that it stores. */
FlagParser flag_switch;   /* bool */
FlagParser flag_text;     /* const char * */
FlagParser flag_word;     /* const char *, one of the choices */
FlagParser flag_choice;   /* an enum: the index among the choices */
FlagParser flag_count;    /* uint32_t */
FlagParser flag_positive; /* the same, from 1 */
FlagParser flag_size;     /* uint64_t, from 512M, 4G, 4GiB or 1.5g */
FlagParser flag_number;   /* FlagNumber */

/* The ways in which llama.cpp lets a user say yes and no. */
#define FLAG_WORDS_FOR_ON "on enabled true 1"
#define FLAG_WORDS_FOR_OFF "off disabled false 0"

/* Returns the index of a word in a list whose words are parted by any of `separators`, or -1. */
int flag_find_word(const char *list, const char *separators, const char *word);

/* Adds the value of a repeated flag to a list that ends with NULL. Returns false if it has `most` already. */
bool flag_append(const char **list, size_t most, const char *text);

/* Room for the arguments that are no flags. */
typedef struct {
    const char **list;
    size_t most;
} Operands;

#define NO_OPERANDS ((Operands){0})

/* A flag, with the struct that it stores into. */
typedef struct {
    const Flag *flag; /* NULL if none was found */
    void *values;
} BoundFlag;

BoundFlag flags_find(const FlagTable *tables, size_t count, const char *name);

/* These three return an exit status, having said what is wrong. `name` is the flag as the user wrote it. */
int flag_store(BoundFlag bound, const char *name, const char *text);
int flags_refuse_operand(const char *operand);
int flags_parse(int argc, char **argv, const FlagTable *tables, size_t count, Operands operands);

void flags_print_help(FILE *out, const FlagTable *tables, size_t count);

#endif
