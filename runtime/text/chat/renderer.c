#include "runtime/text/chat/renderer.h"

#include <ctype.h>
#include <stdlib.h>

#include "io/base/basics.h"
#include "io/base/big_integer.h"
#include "runtime/text/chat/messages.h"

/* These are put into made-up messages and searched for in the output. No template contains them, or changes
 * them by trimming or escaping. */
#define STAND_IN "zq7standin7qz"
#define PROBE "zq7probe7qz"

static void output_release(JinjaOutput *output) {
    free(output->text);
    free(output->foreign);
}

static Span output_text(const JinjaOutput *output) {
    return (Span){output->text, output->length};
}

static Status render(const Renderer *renderer, json_t *messages, json_t *tools, JinjaOutput *output) {
    *output = (JinjaOutput){0};
    TRY(check_added(json_object_set(renderer->variables, "messages", messages)));
    TRY(check_added(json_object_set(renderer->variables, "tools", tools ? tools : renderer->no_tools)));
    TRY(chat_render(renderer->chat, renderer->tokenizer, renderer->variables, renderer->now, output));
    output->length = big_integers_unquote(output->text, (char *)output->foreign, output->length);
    output->text[output->length] = '\0';
    return STATUS_OK;
}

Status renderer_add_opening(const Renderer *renderer, json_t *messages, json_t *tools, Draft *draft) {
    JinjaOutput output;
    TRY(render(renderer, messages, tools, &output));
    draft_add_rendered(draft, &output, 0, output.length);
    output_release(&output);
    return draft->status;
}

static json_t *stand_in_call(json_t *name, bool last) {
    return json_pack("{s:O, s:{s:s}}", "name", name, "arguments", "a", last ? STAND_IN : "");
}

/* Returns a question and a reply that ends with STAND_IN: as its text, or as the last argument of its calls.
 */
static json_t *stand_in_exchange(const json_t *calls) {
    json_t *made = calls ? json_array() : NULL;
    size_t count = json_array_size(calls);
    for (size_t i = 0; i < count; i++) {
        const json_t *call = json_array_get(calls, i);
        json_array_append_new(made, json_pack("{s:O, s:s, s:o}", "id", json_object_get(call, "id"), "type",
                                              "function", "function",
                                              stand_in_call(json_object_get(call, "name"), i + 1 == count)));
    }
    return json_pack("[{s:s, s:s}, {s:s, s:s, s:o*}]", "role", "user", "content", "?", "role", "assistant",
                     "content", calls ? "" : STAND_IN, "tool_calls", made);
}

/* Rewrites the stand-in calls' arguments as JSON text, which is the only form that a few templates take. */
static Status spell_arguments(json_t *exchange) {
    const json_t *calls = json_object_get(json_array_get(exchange, 1), "tool_calls");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const char *text = i + 1 == json_array_size(calls) ? "{\"a\": \"" STAND_IN "\"}" : "{}";
        TRY(check_added(json_object_set_new(json_object_get(json_array_get(calls, i), "function"),
                                            "arguments", json_string(text))));
    }
    return STATUS_OK;
}

/* Moves *at past the rest of the stand-in call, if the template closes it as the dialect does. */
static bool skip_call_end(const Dialect *dialect, Span text, size_t *at) {
    Draft ours = {0};
    json_t *name = json_string("f");
    json_t *calls = json_pack("[o]", stand_in_call(name, true));
    draft_add_calls(&ours, dialect, calls, 0);
    Span end = bytes_span(&ours.text);
    bool same = calls && ours.status == STATUS_OK;
    for (size_t i = span_find(end, span_of(STAND_IN)) + strlen(STAND_IN); same && i < end.length; i++) {
        if (is_blank(end.data[i]))
            continue;
        *at = text.length - span_trim_start(span_from(text, *at)).length;
        /* The digits of a call's id are its own. */
        same = *at < text.length &&
               (text.data[*at] == end.data[i] ||
                (isdigit((unsigned char)text.data[*at]) && isdigit((unsigned char)end.data[i])));
        *at += 1;
    }
    json_decref(name);
    json_decref(calls);
    draft_release(&ours);
    return same;
}

/* Moves *at past the mark, if it comes next. */
static void skip_mark(const Dialect *dialect, Mark mark, Span text, size_t *at) {
    if (span_starts(span_from(text, *at), dialect_mark(dialect, mark)))
        *at += dialect_mark(dialect, mark).length;
}

/* Renders the stand-in exchange followed by `messages`. The seam is the output from *start on. The caller
 * releases *output, on failure too. */
static Status render_seam(const Renderer *renderer, const json_t *calls, json_t *messages,
                          JinjaOutput *output, size_t *start) {
    json_t *exchange = stand_in_exchange(calls);
    json_t *no_tools = calls ? json_array() : NULL;
    *output = (JinjaOutput){0};
    Status status = check_added(json_array_extend(exchange, messages));
    if (status == STATUS_OK)
        status = render(renderer, exchange, no_tools, output);
    if (status == STATUS_INVALID && calls && spell_arguments(exchange) == STATUS_OK)
        status = render(renderer, exchange, no_tools, output);
    json_decref(exchange);
    json_decref(no_tools);
    TRY(status);
    *start = span_find(output_text(output), span_of(STAND_IN)) + strlen(STAND_IN);
    if (*start > output->length || (calls && !skip_call_end(renderer->dialect, output_text(output), start)))
        return FAIL(STATUS_UNSUPPORTED, "the chat template leaves out the assistant's messages");
    skip_mark(renderer->dialect, MARK_TEXT_CLOSE, output_text(output), start);
    skip_mark(renderer->dialect, MARK_REPLY_CLOSE, output_text(output), start);
    return STATUS_OK;
}

/* Adds a seam with `first_number` added to the number of each call in it. A template that numbers results
 * itself, as in functions.f:0, has seen only this reply's calls. Such a number is the template's own text,
 * after a colon that follows the tool's name. */
static void add_renumbered(Draft *draft, const JinjaOutput *output, size_t start, size_t first_number) {
    for (size_t at = start; at + 1 < output->length; at++) {
        if (output->text[at] != ':' || !output->foreign[at - 1] || output->foreign[at] ||
            output->foreign[at + 1] || !isdigit((unsigned char)output->text[at + 1]))
            continue;
        char digits[24];
        char *end;
        snprintf(digits, sizeof digits, "%zu", first_number + strtoul(output->text + at + 1, &end, 10));
        draft_add_rendered(draft, output, start, at + 1);
        draft_add_own(draft, span_of(digits));
        start = (size_t)(end - output->text);
    }
    draft_add_rendered(draft, output, start, output->length);
}

Status renderer_add_seam(const Renderer *renderer, const json_t *calls, size_t first_number, json_t *messages,
                         Draft *draft) {
    JinjaOutput output;
    size_t start;
    Status status = render_seam(renderer, renderer->writes_calls ? calls : NULL, messages, &output, &start);
    if (status == STATUS_OK && dialect_numbers_calls(renderer->dialect))
        add_renumbered(draft, &output, start, first_number);
    else if (status == STATUS_OK)
        draft_add_rendered(draft, &output, start, output.length);
    output_release(&output);
    return status == STATUS_OK ? draft->status : status;
}

/* Tells whether the template renders these messages with `word` in the output. Takes over `messages` and
 * `tools`. */
static bool opening_shows(const Renderer *renderer, json_t *messages, json_t *tools, const char *word) {
    JinjaOutput output;
    bool shown = render(renderer, messages, tools, &output) == STATUS_OK && strstr(output.text, word);
    output_release(&output);
    json_decref(messages);
    json_decref(tools);
    return shown;
}

/* Tells whether the seam for these messages contains PROBE. Takes over `messages`. Sets *end to the token
 * that the seam starts with, if that is a special one. */
static bool seam_shows_probe(const Renderer *renderer, const json_t *calls, json_t *messages, int32_t *end) {
    JinjaOutput output;
    size_t start;
    size_t length;
    bool shown = render_seam(renderer, calls, messages, &output, &start) == STATUS_OK &&
                 strstr(output.text + start, PROBE);
    if (shown && end) {
        Span seam = span_trim_start(span_from(output_text(&output), start));
        *end = tokenizer_match_added(renderer->tokenizer, seam.data, seam.length, &length);
    }
    output_release(&output);
    json_decref(messages);
    return shown;
}

static json_t *pair(const char *role, const char *content, const char *next_role, const char *next_content) {
    return json_pack("[{s:s, s:s}, {s:s, s:s}]", "role", role, "content", content, "role", next_role,
                     "content", next_content);
}

static json_t *question(const char *text) {
    return json_pack("[{s:s, s:s}]", "role", "user", "content", text);
}

/* Finds what the template puts before a reply's text: empty thinking tags, or a space. */
static void probe_replies(Renderer *renderer) {
    JinjaOutput output;
    size_t start;
    json_t *messages = question(PROBE);
    if (render_seam(renderer, NULL, messages, &output, &start) == STATUS_OK) {
        Span before = span_slice(output_text(&output), 0, span_find(output_text(&output), span_of(STAND_IN)));
        Span asked = span_from(before, span_find(before, span_of("?")));
        renderer->always_thinks = span_find(asked, span_of("<think></think>")) < asked.length &&
                                  !span_ends(span_trim_end(output_text(&output)), span_of("think>"));
        renderer->pads_text =
            span_ends(before, span_of(" ")) && !span_ends(output_text(&output), span_of(" "));
    }
    output_release(&output);
    json_decref(messages);
}

static void probe_roles(Renderer *renderer) {
    renderer->takes_system = opening_shows(renderer, pair("system", PROBE, "user", "?"), NULL, PROBE);
    renderer->takes_repeated_user = opening_shows(renderer, pair("user", PROBE, "user", "?"), NULL, PROBE);
    /* Where messages have headers, each system message restates whom the model may address. */
    renderer->takes_late_system =
        !dialect_has(renderer->dialect, MARK_MESSAGE_BODY) &&
        seam_shows_probe(renderer, NULL, pair("system", PROBE, "user", "?"), &renderer->ends[2]);
    seam_shows_probe(renderer, NULL, question(PROBE), &renderer->ends[0]);
}

static json_t *probe_tool_list(const char *name) {
    return json_pack("[{s:s, s:{s:s, s:s, s:{s:s, s:{}}}}]", "type", "function", "function", "name", name,
                     "description", "", "parameters", "type", "object", "properties");
}

static void probe_tools(Renderer *renderer) {
    json_t *calls = json_pack("[{s:s, s:s}]", "name", "f", "id", "call00000");
    json_t *results =
        json_pack("[{s:s, s:s, s:s}]", "role", "tool", "content", PROBE, "tool_call_id", "call00000");
    json_t *tools = probe_tool_list(PROBE);
    renderer->writes_calls = seam_shows_probe(renderer, calls, json_incref(results), &renderer->ends[1]);
    /* A template that asks for a format which we cannot parse is not told of the tools. */
    bool known = renderer->writes_calls || renderer->dialect->clues[0] ||
                 chat_template_mentions(renderer->chat, "<tool_call>");
    renderer->lists_tools = opening_shows(renderer, question("?"), tools, PROBE) && known;
    renderer->takes_results =
        renderer->writes_calls || (known && seam_shows_probe(renderer, NULL, json_incref(results), NULL));
    json_decref(results);
    json_decref(calls);
}

/* Tells whether the template keeps the reasoning of a stand-in reply that is followed by the message `next`.
 * Takes over `next`. */
static bool shows_reasoning(const Renderer *renderer, const json_t *calls, json_t *next, json_t *tools) {
    json_t *exchange = stand_in_exchange(calls);
    json_object_update_new(
        json_array_get(exchange, 1),
        json_pack("{s:s, s:s, s:s}", "reasoning_content", PROBE, "reasoning", PROBE, "thinking", PROBE));
    json_array_append_new(exchange, next);
    JinjaOutput output;
    Status status = render(renderer, exchange, tools, &output);
    if (status == STATUS_INVALID && calls && spell_arguments(exchange) == STATUS_OK)
        status = render(renderer, exchange, tools, &output);
    bool kept = status == STATUS_OK && strstr(output.text, PROBE);
    output_release(&output);
    json_decref(exchange);
    return kept;
}

/* Records the parts in which two generation prompts differ, after their common beginning. */
static void compare_endings(HistoryRules *history, Span think_open, Span fresh, Span answered) {
    size_t common = 0;
    while (common < fresh.length && common < answered.length && fresh.data[common] == answered.data[common])
        common++;
    /* An empty ending would be found everywhere, even where the template has opened no reasoning. */
    if (common == fresh.length && common < answered.length && span_ends(fresh, think_open))
        common -= think_open.length;
    if (max_u64(fresh.length, answered.length) - common >= sizeof history->fresh_ending)
        return;
    memcpy(history->fresh_ending, fresh.data + common, fresh.length - common);
    memcpy(history->answered_ending, answered.data + common, answered.length - common);
}

/* Compares the generation prompt for a new reply with the text before a reply that has been answered. */
static void probe_endings(Renderer *renderer, json_t *tools) {
    json_t *first = question(PROBE);
    json_t *later = pair("user", PROBE, "assistant", STAND_IN);
    json_array_append_new(later, json_pack("{s:s, s:s}", "role", "user", "content", "?"));
    JinjaOutput fresh;
    JinjaOutput answered = {0};
    if (render(renderer, first, tools, &fresh) == STATUS_OK &&
        render(renderer, later, tools, &answered) == STATUS_OK) {
        Span now = span_from(output_text(&fresh), span_find(output_text(&fresh), span_of(PROBE)));
        Span then = span_from(output_text(&answered), span_find(output_text(&answered), span_of(PROBE)));
        then = span_slice(then, 0, span_find(then, span_of(STAND_IN)));
        /* A reply writes the opening of its text itself. */
        Span text_open = dialect_mark(renderer->dialect, MARK_TEXT_OPEN);
        if (span_ends(then, text_open))
            then.length -= text_open.length;
        Span think_open = span_trim(dialect_mark(renderer->dialect, MARK_THINK_OPEN));
        compare_endings(&renderer->history, think_open, now, then);
    }
    output_release(&fresh);
    output_release(&answered);
    json_decref(first);
    json_decref(later);
}

/* Finds which earlier replies keep their reasoning. The probes have a tool if the request does, since some
 * templates then keep all of it. */
static void probe_history(Renderer *renderer, const ChatRequest *request) {
    HistoryRules *history = &renderer->history;
    json_t *tools = json_array_size(request->tools) > 0 ? probe_tool_list("f") : NULL;
    json_t *calls = json_pack("[{s:s, s:s}]", "name", "f", "id", "call00000");
    history->keeps_reasoning_of_calls = shows_reasoning(
        renderer, calls,
        json_pack("{s:s, s:s, s:s}", "role", "tool", "content", "!", "tool_call_id", "call00000"), tools);
    history->keeps_answered_reasoning =
        shows_reasoning(renderer, NULL, json_pack("{s:s, s:s}", "role", "user", "content", "?"), tools);
    /* Where messages have headers, a reply writes its own. */
    if (renderer->may_think && !history->keeps_answered_reasoning && !renderer->pads_text &&
        !dialect_has(renderer->dialect, MARK_MESSAGE_BODY))
        probe_endings(renderer, tools);
    json_decref(calls);
    json_decref(tools);
}

static bool renders_question(const Renderer *renderer) {
    return opening_shows(renderer, question(PROBE), NULL, PROBE);
}

/* A template that is made for tools may loop over them without asking whether there are any. */
static Status probe_absent_tools(Renderer *renderer) {
    if (renders_question(renderer))
        return STATUS_OK;
    renderer->no_tools = json_array();
    if (!renderer->no_tools) {
        renderer->no_tools = json_null();
        return FAIL_NO_MEMORY();
    }
    return STATUS_OK;
}

static const char *const EFFORT_VARIABLES[] = {"reasoning_effort", "reasoning_strength", "thinking_effort"};

static Status set_effort_word(Renderer *renderer, const char *word) {
    for (size_t i = 0; i < COUNT_OF(EFFORT_VARIABLES); i++)
        TRY(check_added(json_object_set_new(renderer->variables, EFFORT_VARIABLES[i], json_string(word))));
    return STATUS_OK;
}

/* Templates refuse the levels that they do not know, so the nearest ones are tried in turn. */
static Status set_effort(Renderer *renderer, Effort effort, bool thinking_is_off) {
    static const char *const nearest[EFFORT_COUNT][5] = {
        [EFFORT_LOW] = {"low", "minimal", "medium", "high", "xhigh"},
        [EFFORT_MEDIUM] = {"medium", "high", "low", "xhigh", "max"},
        [EFFORT_HIGH] = {"high", "xhigh", "max", "medium", "low"},
        [EFFORT_MAX] = {"high", "xhigh", "max", "medium", "low"}};
    const char *own = renderer->dialect->efforts[effort];
    if (effort == EFFORT_MAX && !own && chat_template_mentions(renderer->chat, "xhigh"))
        own = "xhigh";
    if (thinking_is_off && chat_template_mentions(renderer->chat, "'no_think'"))
        own = "no_think";
    if (thinking_is_off && renderer->dialect->no_effort)
        own = renderer->dialect->no_effort;
    if (own) {
        TRY(set_effort_word(renderer, own));
        if (renders_question(renderer))
            return STATUS_OK;
    }
    for (size_t i = 0; i < COUNT_OF(nearest[effort]); i++) {
        TRY(set_effort_word(renderer, nearest[effort][i]));
        if (renders_question(renderer))
            return STATUS_OK;
    }
    for (size_t i = 0; i < COUNT_OF(EFFORT_VARIABLES); i++)
        json_object_del(renderer->variables, EFFORT_VARIABLES[i]);
    return STATUS_OK;
}

static Status set_given_variables(Renderer *renderer, const ChatRequest *request) {
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)request->kwargs, name, value) {
        if (!chat_names_token(name))
            TRY(check_added(json_object_set(renderer->variables, name, value)));
    }
    return check_added(json_object_set_new(renderer->variables, "add_generation_prompt", json_true()));
}

/* Sets the template's variables. The request's own are set twice: first so that the probes see them, and last
 * so that they override what the probes chose. */
static Status set_variables(Renderer *renderer, const ChatRequest *request) {
    bool off = request->thinking == THINKING_OFF;
    if (request->thinking != THINKING_DEFAULT)
        TRY(check_added(json_object_update_new(
            renderer->variables, json_pack("{s:b, s:b}", "enable_thinking", !off, "thinking", !off))));
    if (request->thinking != THINKING_DEFAULT && renderer->dialect->has_thinking_mode)
        TRY(check_added(json_object_set_new(renderer->variables, "thinking_mode",
                                            json_string(off ? "disabled" : "enabled"))));
    TRY(set_given_variables(renderer, request));
    TRY(probe_absent_tools(renderer));
    if (off || request->effort != EFFORT_COUNT)
        TRY(set_effort(renderer, off ? EFFORT_LOW : request->effort, off));
    return set_given_variables(renderer, request);
}

static bool knows_thinking(const Renderer *renderer) {
    char tag[64];
    Span open = span_trim(dialect_mark(renderer->dialect, MARK_THINK_OPEN));
    snprintf(tag, sizeof tag, "%.*s", (int)open.length, open.data);
    if (chat_template_mentions(renderer->chat, tag))
        return true;
    /* A template may put the tag together from parts, which leaves only the tokenizer to tell. Many
     * vocabularies have "<think>" for models that never use it. */
    size_t length;
    return strcmp(tag, "<think>") != 0 &&
           tokenizer_match_added(renderer->tokenizer, open.data, open.length, &length) != NO_TOKEN;
}

Status renderer_start(Renderer *renderer, const ChatTemplate *chat, const Tokenizer *tokenizer,
                      const ChatRequest *request, int64_t now) {
    *renderer = (Renderer){.chat = chat,
                           .tokenizer = tokenizer,
                           .now = now,
                           .variables = json_object(),
                           .no_tools = json_null(),
                           .dialect = dialect_detect(chat),
                           .ends = {NO_TOKEN, NO_TOKEN, NO_TOKEN}};
    TRY(set_variables(renderer, request));
    renderer->may_think = knows_thinking(renderer);
    probe_roles(renderer);
    probe_replies(renderer);
    probe_tools(renderer);
    probe_history(renderer, request);
    return STATUS_OK;
}

void renderer_release(Renderer *renderer) {
    json_decref(renderer->variables);
    json_decref(renderer->no_tools);
}

bool renderer_is_end(const Renderer *renderer, int32_t token) {
    Span spelling;
    spelling.data = tokenizer_bytes(renderer->tokenizer, token, &spelling.length);
    if (spelling.length && span_equal(spelling, dialect_mark(renderer->dialect, MARK_MESSAGE_END)))
        return false;
    if (spelling.length && span_equal(spelling, dialect_mark(renderer->dialect, MARK_TURN_END)))
        return true;
    for (size_t i = 0; token != NO_TOKEN && i < COUNT_OF(renderer->ends); i++)
        if (token == renderer->ends[i])
            return true;
    return tokenizer_is_end(renderer->tokenizer, token);
}
