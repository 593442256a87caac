#include "runtime/programs/common/thinking_flags.h"

#include <stdint.h>
#include <string.h>

#include "io/base/json.h"

static const char *set_member(json_t *request, const char *name, json_t *value) {
    return json_object_set_new(request, name, value) == 0 ? NULL : flag_no_memory;
}

static const char *leave_to_model(json_t *request, const char *name) {
    json_object_del(request, name);
    return NULL;
}

static const char *parse_switch(const Flag *flag, const char *text, void *request) {
    if (flag_find_word("auto -1", " ", text) >= 0)
        return leave_to_model(request, "enable_thinking");
    if (flag_find_word(FLAG_WORDS_FOR_ON, " ", text) >= 0)
        return set_member(request, "enable_thinking", json_true());
    if (flag_find_word(FLAG_WORDS_FOR_OFF, " ", text) >= 0)
        return set_member(request, "enable_thinking", json_false());
    return flag->value;
}

static const char *parse_effort(const Flag *flag, const char *text, void *request) {
    if (strcmp(text, "default") == 0)
        return leave_to_model(request, "reasoning_effort");
    const char *word;
    const char *expected = flag_word(flag, text, &word);
    return expected ? expected : set_member(request, "reasoning_effort", json_string(word));
}

static const char *parse_budget(const Flag *flag, const char *text, void *request) {
    uint32_t tokens;
    if (strcmp(text, "-1") == 0)
        return leave_to_model(request, "thinking_budget");
    return flag_count(flag, text, &tokens) || tokens > INT32_MAX
               ? "a whole number, or -1 for no limit"
               : set_member(request, "thinking_budget", json_integer(tokens));
}

static const char *parse_variables(const Flag *flag, const char *text, void *request) {
    (void)flag;
    json_t *variables;
    Status status = json_load_text(text, strlen(text), 0, &variables);
    if (json_is_object(variables))
        return set_member(request, "chat_template_kwargs", variables);
    json_decref(variables);
    return status == STATUS_NO_MEMORY ? flag_no_memory : "a JSON object";
}

static const Flag flags[] = {
    {"--reasoning", "auto|on|off", parse_switch, 0,
     "whether the model thinks before it answers (default: auto, as its chat template decides)"},
    {"--reasoning-effort", "none|minimal|low|medium|high|xhigh|max", parse_effort, 0,
     "how hard it thinks, for models that have such levels"},
    {"--reasoning-budget", "N", parse_budget, 0, "end the thinking after N tokens (default: no limit)"},
    {"--chat-template-kwargs", "JSON", parse_variables, 0,
     "a JSON object of further variables for the chat template"},
    {0},
};

FlagTable thinking_flags_table(json_t *request) {
    return (FlagTable){"Thinking", flags, request};
}
