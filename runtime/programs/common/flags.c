#include "runtime/programs/common/flags.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/programs/common/console.h"

enum { HELP_COLUMN = 32 };

const char flag_no_memory[] = "out of memory";

/* The place of the word in a list, or -1. */
static int find_word(const char *list, const char *separators, const char *word, size_t length) {
    for (int index = 0; *list; index++) {
        size_t size = strcspn(list, separators);
        if (size == length && strncmp(list, word, length) == 0)
            return index;
        list += size + strspn(list + size, separators);
    }
    return -1;
}

const char *flag_switch(const Flag *flag, const char *text, void *to) {
    (void)flag, (void)text;
    *(bool *)to = true;
    return NULL;
}

const char *flag_ignored(const Flag *flag, const char *text, void *to) {
    (void)flag, (void)text, (void)to;
    return NULL;
}

const char *flag_text(const Flag *flag, const char *text, void *to) {
    (void)flag;
    *(const char **)to = text;
    return NULL;
}

const char *flag_word(const Flag *flag, const char *text, void *to) {
    return find_word(flag->value, "|", text, strlen(text)) < 0 ? flag->value : flag_text(flag, text, to);
}

const char *flag_choice(const Flag *flag, const char *text, void *to) {
    int index = find_word(flag->value, "|", text, strlen(text));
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
    *(FlagNumber *)to = (FlagNumber){true, number};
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

static const Flag *find_flag(const FlagTable *tables, size_t count, const char *name, size_t length,
                             char **values) {
    for (const FlagTable *table = tables; table < tables + count; table++)
        for (const Flag *flag = table->flags; flag->names; flag++)
            if (find_word(flag->names, ", ", name, length) >= 0) {
                *values = table->values;
                return flag;
            }
    return NULL;
}

int flags_parse(int argc, char **argv, const FlagTable *tables, size_t count, Operands operands) {
    size_t taken = 0;
    for (int i = 1; i < argc; i++) {
        const char *name = argv[i];
        if (*name != '-') {
            if (taken == operands.most)
                return CONSOLE_USAGE("unexpected argument '%s'; quote text that has spaces, and see --help",
                                     name);
            operands.list[taken++] = name;
            continue;
        }
        int length = (int)strcspn(name, "=");
        const char *text = name[length] ? name + length + 1 : NULL;
        char *values;
        const Flag *flag = find_flag(tables, count, name, (size_t)length, &values);
        if (!flag)
            return CONSOLE_USAGE("there is no flag %.*s; see --help", length, name);
        if (!flag->parse)
            return CONSOLE_USAGE("%.*s is not supported: %s", length, name, flag->help);
        if (!flag->value && text)
            return CONSOLE_USAGE("%.*s takes no value", length, name);
        if (flag->value && !text && !(text = argv[++i]))
            return CONSOLE_USAGE("%s needs a value: %s", name, flag->value);
        const char *expected = flag->parse(flag, text, values + flag->offset);
        if (expected == flag_no_memory)
            return CONSOLE_FAIL("%s", flag_no_memory);
        if (expected)
            return CONSOLE_USAGE("%.*s takes %s, not '%s'", length, name, expected, text);
    }
    return EXIT_DONE;
}

void flags_print_help(FILE *out, const FlagTable *tables, size_t count) {
    for (const FlagTable *table = tables; table < tables + count; table++) {
        fprintf(out, "\n%s:\n", table->title);
        for (const Flag *flag = table->flags; flag->names; flag++) {
            if (!flag->parse || !flag->help)
                continue;
            int width = fprintf(out, "  %s %s", flag->names, flag->value ? flag->value : "");
            if (width >= HELP_COLUMN)
                fputc('\n', out);
            fprintf(out, "%*s%s\n", width >= HELP_COLUMN ? HELP_COLUMN : HELP_COLUMN - width, "", flag->help);
        }
    }
}
