#include "bench/command_line.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/programs/common/text_file.h"

static int parse_tables(int argc, char **argv, Command command, const FlagTable *tables, size_t count) {
    int status = flags_parse(argc, argv, tables, count, command.operands);
    if (status == EXIT_DONE && *command.help) {
        puts(command.usage);
        flags_print_help(stdout, tables, count);
    }
    return status;
}

int parse_command(int argc, char **argv, Command command) {
    FlagTable table = {.title = "Flags", .flags = command.flags, .values = command.values};
    return parse_tables(argc, argv, command, &table, 1);
}

int parse_with_engine(int argc, char **argv, Command command, EngineFlags *engine) {
    const FlagTable tables[] = {{.title = "Flags", .flags = command.flags, .values = command.values},
                                engine_flags_table(engine)};
    engine->options.no_profile = true;
    return parse_tables(argc, argv, command, tables, 2);
}

int parse_with_model(int argc, char **argv, Command command, EngineFlags *engine) {
    int status = parse_with_engine(argc, argv, command, engine);
    if (status != EXIT_DONE || *command.help)
        return status;
    return engine_flags_finish(engine);
}

int tokenize_raw(const offload_model *model, const char *text, const char *path, int32_t **tokens,
                 size_t *count) {
    const offload_vocab *vocab = offload_model_vocab(model);
    if (!vocab)
        return CONSOLE_FAIL("the model has no vocabulary, so it cannot read a text");
    char *content = NULL;
    size_t length = text ? strlen(text) : 0;
    int status = text ? EXIT_DONE : text_file_read(path, &content, &length);
    unsigned how = OFFLOAD_TOKENIZE_ADD_ENDS | OFFLOAD_TOKENIZE_PARSE_CONTROL;
    if (status == EXIT_DONE)
        status = console_check(offload_tokenize(vocab, text ? text : content, length, how, tokens, count));
    free(content);
    return status;
}

int output_json(json_t *json) {
    if (!json)
        return CONSOLE_FAIL("out of memory");
    json_dumpf(json, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(json);
    return EXIT_DONE;
}
