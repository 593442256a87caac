#include "runtime/programs/common/flags.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/programs/common/console.h"

/* In the help, descriptions start at this column and are wrapped to this width. */
enum { HELP_COLUMN = 32, HELP_WIDTH = 100 };
enum { MAX_NAME_BYTES = 64 };

const char flag_no_memory[] = "out of memory";

int flag_find_word(const char *list, const char *separators, const char *word) {
    size_t length = strlen(word);
    for (int index = 0; *list; index++) {
        size_t size = strcspn(list, separators);
        if (size == length && strncmp(list, word, length) == 0)
            return index;
        list += size + strspn(list + size, separators);
    }
    return -1;
}

const char *flag_switch(const Flag *flag, const char *text, void *to) {
    (void)flag;
    (void)text;
    *(bool *)to = true;
    return NULL;
}

const char *flag_text(const Flag *flag, const char *text, void *to) {
    (void)flag;
    *(const char **)to = text;
    return NULL;
}

const char *flag_word(const Flag *flag, const char *text, void *to) {
    return flag_find_word(flag->value, "|", text) < 0 ? flag->value : flag_text(flag, text, to);
}

const char *flag_choice(const Flag *flag, const char *text, void *to) {
    int index = flag_find_word(flag->value, "|", text);
    memcpy(to, &index, sizeof index);
    return index < 0 ? flag->value : NULL;
}

const char *flag_count(const Flag *flag, const char *text, void *to) {
    (void)flag;
    char *end;
    unsigned long long count = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || count > UINT32_MAX)
        return "a whole number from 0 to 4294967295";
    *(uint32_t *)to = (uint32_t)count;
    return NULL;
}

const char *flag_positive(const Flag *flag, const char *text, void *to) {
    return flag_count(flag, text, to) || *(uint32_t *)to == 0 ? "a whole number from 1 up" : NULL;
}

const char *flag_size(const Flag *flag, const char *text, void *to) {
    (void)flag;
    static const char units[] = "KMGT";
    char *end;
    double size = strtod(text, &end);
    bool plain_number = end == text + strspn(text, "0123456789.");
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (unit) {
        size = ldexp(size, 10 * (int)(unit - units + 1));
        end += strcasecmp(end + 1, "iB") == 0 ? 2 : 1;
    }
    if (!plain_number || (*end && strcasecmp(end, "B") != 0) || size < 1 || size > 0x1p56)
        return "a size such as 512M, 4G, 4GiB or 1.5g";
    *(uint64_t *)to = (uint64_t)size;
    return NULL;
}

const char *flag_number(const Flag *flag, const char *text, void *to) {
    (void)flag;
    char *end;
    double number = strtod(text, &end);
    if (end == text || *end || !isfinite(number))
        return "a number";
    *(FlagNumber *)to = (FlagNumber){.given = true, .value = number};
    return NULL;
}

bool flag_append(const char **list, size_t most, const char *text) {
    size_t count = 0;
    while (list[count])
        count++;
    if (count < most)
        list[count] = text;
    return count < most;
}

BoundFlag flags_find(const FlagTable *tables, size_t count, const char *name) {
    for (const FlagTable *table = tables; table < tables + count; table++)
        for (const Flag *flag = table->flags; flag->names; flag++)
            if (flag_find_word(flag->names, ", ", name) >= 0)
                return (BoundFlag){flag, table->values};
    return (BoundFlag){0};
}

int flag_store(BoundFlag bound, const char *name, const char *text) {
    const char *expected = bound.flag->parse(bound.flag, text, (char *)bound.values + bound.flag->offset);
    if (expected == flag_no_memory)
        return CONSOLE_FAIL("%s", flag_no_memory);
    if (expected)
        return CONSOLE_USAGE("%s takes %s, not '%s'", name, expected, text);
    return EXIT_DONE;
}

int flags_refuse_operand(const char *operand) {
    return CONSOLE_USAGE("unexpected argument '%s'; quote text that has spaces, and see --help", operand);
}

int flags_parse(int argc, char **argv, const FlagTable *tables, size_t count, Operands operands) {
    size_t taken = 0;
    for (int i = 1; i < argc; i++) {
        const char *word = argv[i];
        if (*word != '-') {
            if (taken == operands.most)
                return flags_refuse_operand(word);
            operands.list[taken++] = word;
            continue;
        }
        size_t length = strcspn(word, "=");
        char name[MAX_NAME_BYTES];
        snprintf(name, sizeof name, "%.*s", (int)length, word);
        const char *text = word[length] ? word + length + 1 : NULL;
        BoundFlag bound = flags_find(tables, count, name);
        if (!bound.flag)
            return CONSOLE_USAGE("there is no flag %s; see --help", name);
        if (!bound.flag->value && text)
            return CONSOLE_USAGE("%s takes no value", name);
        if (bound.flag->value && !text) {
            i++;
            if (i == argc)
                return CONSOLE_USAGE("%s needs a value: %s", name, bound.flag->value);
            text = argv[i];
        }
        int status = flag_store(bound, name, text);
        if (status != EXIT_DONE)
            return status;
    }
    return EXIT_DONE;
}

/* Prints a description in the right-hand column. `column` is where the cursor stands. */
static void print_description(FILE *out, int column, const char *text) {
    if (column >= HELP_COLUMN) {
        fputc('\n', out);
        column = 0;
    }
    while (*text) {
        int length = (int)strlen(text);
        if (length > HELP_WIDTH - HELP_COLUMN) {
            const char *space = memrchr(text, ' ', HELP_WIDTH - HELP_COLUMN + 1);
            length = space ? (int)(space - text) : length;
        }
        fprintf(out, "%*s%.*s\n", HELP_COLUMN - column, "", length, text);
        column = 0;
        text += length;
        text += strspn(text, " ");
    }
}

void flags_print_help(FILE *out, const FlagTable *tables, size_t count) {
    for (const FlagTable *table = tables; table < tables + count; table++) {
        fprintf(out, "\n%s:\n", table->title);
        for (const Flag *flag = table->flags; flag->names; flag++) {
            if (!flag->help)
                continue;
            int column = fprintf(out, "  %s %s", flag->names, flag->value ? flag->value : "");
            print_description(out, column, flag->help);
        }
    }
}
