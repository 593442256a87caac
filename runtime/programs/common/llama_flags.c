#include "runtime/programs/common/llama_flags.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"
#include "runtime/programs/common/console.h"

enum { NAME_BYTES = 64, LIST_BYTES = 2048 };

/* One flag of the command line, or one variable. */
typedef struct {
    char name[NAME_BYTES];  /* as the user wrote it */
    const char *value;      /* NULL for a switch */
    BoundFlag own;          /* the program's flag of this name, if it has one */
    const LlamaFlag *llama; /* the table's row, or NULL */
} Argument;

/* llama.cpp's types for the KV cache, each with our nearest type that has at least as many bits. */
typedef struct {
    const char *names;
    const char *flag;
    const char *value;
} CacheType;

/* The most precise comes first. */
static const CacheType cache_types[] = {{"f32", "--kv-type", "f32"},
                                        {"f16 bf16", "--kv-type", "f16"},
                                        {"q8_0 q5_0 q5_1", "--kv-type", "q8_0"},
                                        {"q4_0 q4_1 iq4_nl", "--kv-bits", "4"}};

typedef struct {
    const FlagTable *tables;
    size_t table_count;
    LlamaProgram program;
    Argument *arguments; /* of the command line */
    size_t argument_count;

    const char *key_type;
    const char *value_type;
    const CacheType *cache_type; /* chosen for those two, or NULL */
    const char *repository;      /* of -hf */
    const char *hf_file;

    /* These lists of names are printed at the end. */
    char variables[LIST_BYTES];
    char ignored[LIST_BYTES];
    bool refused;
} LlamaParser;

static bool is_listed(const char *list, const char *word) {
    return flag_find_word(list, " ", word) >= 0;
}

static void add_to_list(char list[LIST_BYTES], const char *name) {
    size_t used = strlen(list);
    if (flag_find_word(list, ", ", name) < 0)
        snprintf(list + used, LIST_BYTES - used, "%s%s", used > 0 ? ", " : "", name);
}

static BoundFlag find_own(const LlamaParser *parser, const char *name) {
    return flags_find(parser->tables, parser->table_count, name);
}

static bool belongs_here(const LlamaParser *parser, const LlamaFlag *row) {
    return row->program == LLAMA_BOTH || row->program == parser->program;
}

/* Prefers this program's row. The other program's still tells how many values to pass over. */
static const LlamaFlag *find_row(const LlamaParser *parser, const char *name) {
    const LlamaFlag *found = NULL;
    for (const LlamaFlag *row = llama_flag_table; row->names; row++)
        if (is_listed(row->names, name) && (!found || belongs_here(parser, row)))
            found = row;
    return found;
}

/* ---- Reading the command line ---- */

/* Looks the flag up. As in llama.cpp, an underscore in a long name stands for a hyphen. */
static void identify(const LlamaParser *parser, Argument *argument) {
    char name[NAME_BYTES];
    memcpy(name, argument->name, sizeof name);
    for (char *underscore = strchr(name, '_'); underscore; underscore = strchr(underscore, '_'))
        *underscore = '-';
    argument->own = find_own(parser, name);
    argument->llama = find_row(parser, name);
}

static int count_values(const Argument *argument, const char *next) {
    if (argument->own.flag)
        return argument->own.flag->value ? 1 : 0;
    if (argument->llama && argument->llama->values != LLAMA_OPTIONAL_VALUE)
        return argument->llama->values;
    /* An unknown flag is treated likewise, so that the flags after it can be checked too. */
    return argument->value || (next && *next != '-') ? 1 : 0;
}

static int split_command_line(LlamaParser *parser, int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        const char *word = argv[i];
        if (*word != '-')
            return flags_refuse_operand(word);
        Argument *argument = &parser->arguments[parser->argument_count++];
        size_t length = strcspn(word, "=");
        snprintf(argument->name, sizeof argument->name, "%.*s", (int)length, word);
        argument->value = word[length] ? word + length + 1 : NULL;
        identify(parser, argument);

        int wanted = count_values(argument, argv[i + 1]);
        if (argument->value && wanted == 0)
            return CONSOLE_USAGE("%s takes no value", argument->name);
        int following = argument->value ? wanted - 1 : wanted;
        if (i + following >= argc)
            return CONSOLE_USAGE("%s needs a value%s%s", argument->name, argument->own.flag ? ": " : "",
                                 argument->own.flag ? argument->own.flag->value : "");
        if (!argument->value && following > 0)
            argument->value = argv[i + 1];
        i += following;
    }
    return EXIT_DONE;
}

/* ---- Applying one argument ---- */

/* Parsing goes on after a refusal, so that the user hears of all of them at once. */
static int refuse(LlamaParser *parser, const Argument *argument, const char *advice) {
    console_say("%s is not supported: %s", argument->name, advice);
    parser->refused = true;
    return EXIT_DONE;
}

static int pass_on(LlamaParser *parser, const Argument *argument, const char *ours, const char *value) {
    BoundFlag own = find_own(parser, ours);
    if (own.flag)
        return flag_store(own, argument->name, value);
    return refuse(parser, argument,
                  parser->program == LLAMA_CLI ? "it is a flag of offload-serve"
                                               : "it is a flag of offload-run");
}

/* Numbers are compared by value, so that 0.0 counts as 0. */
static bool is_harmless(const LlamaFlag *row, const char *value) {
    if (!row->harmless)
        return false;
    FlagNumber number;
    char shortest[NAME_BYTES];
    if (flag_number(NULL, value, &number) != NULL)
        return is_listed(row->harmless, value);
    snprintf(shortest, sizeof shortest, "%g", number.value);
    return is_listed(row->harmless, shortest);
}

/* Keys and values share one type here, so the more precise of the two is taken. */
static int set_cache_type(LlamaParser *parser, const Argument *argument, const char **type) {
    *type = argument->value;
    bool known = false;
    parser->cache_type = NULL;
    for (const CacheType *row = cache_types; row < cache_types + COUNT_OF(cache_types); row++) {
        known = known || is_listed(row->names, *type);
        bool is_asked_for =
            is_listed(row->names, parser->key_type) || is_listed(row->names, parser->value_type);
        if (is_asked_for && !parser->cache_type)
            parser->cache_type = row;
    }
    if (!known)
        return CONSOLE_USAGE("%s takes f32, f16, bf16, q8_0, q5_1, q5_0, q4_1, q4_0 or iq4_nl, not '%s'",
                             argument->name, *type);
    return pass_on(parser, argument, parser->cache_type->flag, parser->cache_type->value);
}

static int set_variable(const char *name, const char *value) {
    return setenv(name, value, 1) == 0 ? EXIT_DONE : CONSOLE_FAIL("out of memory");
}

/* The list is separated by commas. llama.cpp's word "localhost" allows only the server's own page, which is
 * the default here. */
static int allow_origins(LlamaParser *parser, const Argument *argument) {
    static char origins[LIST_BYTES]; /* The program's flags point into it. */
    static size_t used;
    size_t size = strlen(argument->value) + 1;
    if (size > sizeof origins - used)
        return CONSOLE_USAGE("%s takes at most %d characters in all", argument->name, LIST_BYTES - 1);
    char *rest = memcpy(origins + used, argument->value, size);
    used += size;
    int status = EXIT_DONE;
    while (rest && status == EXIT_DONE) {
        const char *origin = strsep(&rest, ", ");
        if (*origin && strcmp(origin, "localhost") != 0)
            status = pass_on(parser, argument, argument->llama->ours, origin);
    }
    return status;
}

/* Keeps track of our own flags that -hff, -ctk and -ctv depend on. */
static void watch_own_flag(LlamaParser *parser, const Flag *flag, const char *value) {
    if (flag == find_own(parser, "--hf-repo").flag)
        parser->repository = value;
    else if (flag == find_own(parser, "--model").flag)
        parser->repository = NULL;
    else if (flag == find_own(parser, "--kv-type").flag || flag == find_own(parser, "--kv-bits").flag)
        parser->cache_type = NULL;
}

static int apply(LlamaParser *parser, const Argument *argument) {
    const LlamaFlag *row = argument->llama;
    if (argument->own.flag) {
        watch_own_flag(parser, argument->own.flag, argument->value);
        return flag_store(argument->own, argument->name, argument->value);
    }
    if (!row) {
        parser->refused = true;
        console_say("there is no flag %s; see --help", argument->name);
        return EXIT_DONE;
    }
    switch (row->treatment) {
    case LLAMA_MAPPED: return pass_on(parser, argument, row->ours, argument->value);
    case LLAMA_DEFAULT: break;
    case LLAMA_IGNORED: add_to_list(parser->ignored, argument->name); break;
    case LLAMA_REFUSED:
        return is_harmless(row, argument->value) ? EXIT_DONE : refuse(parser, argument, row->advice);
    case LLAMA_KEY_TYPE: return set_cache_type(parser, argument, &parser->key_type);
    case LLAMA_VALUE_TYPE: return set_cache_type(parser, argument, &parser->value_type);
    case LLAMA_HF_FILE: parser->hf_file = argument->value; break;
    case LLAMA_HF_TOKEN: return set_variable("HF_TOKEN", argument->value);
    case LLAMA_OFFLINE: return set_variable("HF_HUB_OFFLINE", "1");
    case LLAMA_ORIGINS: return allow_origins(parser, argument);
    case LLAMA_DRAFT_MODEL:
        /* Of the draft models that llama.cpp takes, only MTP heads are run here. */
        if (strncmp(basename(argument->value), "mtp-", strlen("mtp-")) == 0)
            return pass_on(parser, argument, "--draft-head", argument->value);
        add_to_list(parser->ignored, argument->name);
        break;
    }
    return EXIT_DONE;
}

/* ---- The environment ---- */

/* Whether the command line has the row's flag, or ours for the same thing. */
static bool is_overridden(const LlamaParser *parser, const LlamaFlag *row) {
    const Flag *ours = row->ours ? find_own(parser, row->ours).flag : NULL;
    for (size_t i = 0; i < parser->argument_count; i++) {
        const Argument *argument = &parser->arguments[i];
        if (argument->llama == row || (ours && argument->own.flag == ours))
            return true;
        /* A switch is also overridden by its opposite. */
        bool is_negative = strncmp(argument->name, "--no-", strlen("--no-")) == 0;
        char opposite[2 * NAME_BYTES];
        if (is_negative)
            snprintf(opposite, sizeof opposite, "--%s", argument->name + strlen("--no-"));
        else
            snprintf(opposite, sizeof opposite, "--no%s", argument->name + 1);
        if (is_listed(row->names, opposite))
            return true;
    }
    return false;
}

/* Fills in the name and the value, and returns whether the environment asks for the row's flag. */
static bool read_variable(const LlamaFlag *row, Argument *argument) {
    bool is_negative = strncmp(row->names, "--no-", strlen("--no-")) == 0;
    snprintf(argument->name, sizeof argument->name, "LLAMA_ARG_NO_%s", row->variable);
    if (row->values == 0 && getenv(argument->name))
        return is_negative;
    snprintf(argument->name, sizeof argument->name, "LLAMA_ARG_%s", row->variable);
    const char *value = getenv(argument->name);
    /* An empty variable counts as unset. The key's file is an exception: llama.cpp fails on it, and to start
     * without a key would leave the server open. */
    if (!value || (!*value && strcmp(row->variable, "API_KEY_FILE") != 0))
        return false;
    if (row->values == 0)
        return is_listed(is_negative ? FLAG_WORDS_FOR_OFF : FLAG_WORDS_FOR_ON, value);
    argument->value = value;
    return true;
}

static bool has_any_flag(const LlamaParser *parser, const char *names) {
    for (size_t i = 0; i < parser->argument_count; i++)
        if (is_listed(names, parser->arguments[i].name))
            return true;
    return false;
}

/* A variable must not get in the way of a command that has no use for it: one that runs no model, or one that
 * uses no chat template. */
static bool is_of_use(const LlamaParser *parser, const LlamaFlag *row) {
    if (!belongs_here(parser, row) ||
        has_any_flag(parser, "-h --help --usage --version --self-test -cl --cache-list --cache-remove"))
        return false;
    bool is_for_templates = strstr(row->names, "--reasoning") || strstr(row->names, "--chat-template");
    return !is_for_templates || !has_any_flag(parser, "--raw --tokens -no-cnv --no-conversation");
}

static int apply_environment(LlamaParser *parser) {
    int status = EXIT_DONE;
    for (const LlamaFlag *row = llama_flag_table; row->names && status == EXIT_DONE; row++) {
        Argument argument = {.llama = row};
        if (!row->variable || !is_of_use(parser, row) || !read_variable(row, &argument) ||
            is_overridden(parser, row))
            continue;
        if (row->treatment == LLAMA_MAPPED)
            argument.own = find_own(parser, row->ours);
        if (row->treatment != LLAMA_REFUSED)
            add_to_list(parser->variables, argument.name);
        status = apply(parser, &argument);
    }
    return status;
}

/* ---- The whole ---- */

/* The file takes the place of any quantisation after the repository's name. */
static int apply_hf_file(const LlamaParser *parser) {
    const char *repository = parser->repository;
    if (!repository)
        return CONSOLE_USAGE("--hf-file needs a repository; name it with -hf");
    char name[PATH_MAX];
    snprintf(name, sizeof name, "%.*s:%s", (int)strcspn(repository, ":"), repository, parser->hf_file);
    return flag_store(find_own(parser, "--hf-repo"), "--hf-file", name);
}

static void print_notes(const LlamaParser *parser) {
    if (*parser->variables)
        console_say("taken from the environment: %s", parser->variables);
    if (*parser->ignored)
        console_say("ignoring flags of llama.cpp's that do not change the answer: %s", parser->ignored);
    const CacheType *chosen = parser->cache_type;
    if (chosen &&
        (strcmp(parser->key_type, chosen->value) != 0 || strcmp(parser->value_type, chosen->value) != 0))
        console_say("using %s %s, the nearest to keys in %s and values in %s", chosen->flag, chosen->value,
                    parser->key_type, parser->value_type);
}

int llama_flags_parse(int argc, char **argv, const FlagTable *tables, size_t count, LlamaProgram program) {
    LlamaParser parser = {.tables = tables,
                          .table_count = count,
                          .program = program,
                          .arguments = calloc((size_t)argc + 1, sizeof(Argument)),
                          .key_type = "f16",
                          .value_type = "f16"};
    if (!parser.arguments)
        return CONSOLE_FAIL("out of memory");
    int status = split_command_line(&parser, argc, argv);
    /* The last value of a flag wins, so the environment goes first. */
    if (status == EXIT_DONE)
        status = apply_environment(&parser);
    for (size_t i = 0; i < parser.argument_count && status == EXIT_DONE; i++)
        status = apply(&parser, &parser.arguments[i]);
    free(parser.arguments);
    if (status == EXIT_DONE && parser.refused)
        status = EXIT_USAGE;
    if (status == EXIT_DONE && parser.hf_file)
        status = apply_hf_file(&parser);
    if (status == EXIT_DONE)
        print_notes(&parser);
    return status;
}
