#include "runtime/text/chat/prompt.h"

#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/text/chat/messages.h"

typedef struct {
    const Renderer *renderer;
    const ChatRequest *request;
    const Dialect *dialect;
    Bytes tokens; /* int32_t: the start of the prompt, which is already tokenized */
    Draft draft;  /* the text that follows those tokens */
    Opening opening;
    json_t *waiting;      /* messages for the template that have come since the last reply */
    json_t *calls;        /* that reply's calls, as renderer_add_seam takes them */
    size_t first_number;  /* how many calls the conversation had before those */
    bool started;         /* the opening messages have been rendered */
    bool answered;        /* a user's message follows the reply that is being added */
    size_t passing_bytes; /* at the prompt's end, which will change once its reply is answered */
} PromptBuilder;

static void add_mark(PromptBuilder *builder, Mark mark) {
    draft_add_own(&builder->draft, dialect_mark(builder->dialect, mark));
}

static Span think_start(const PromptBuilder *builder) {
    return span_trim(dialect_mark(builder->dialect, MARK_THINK_OPEN));
}

static Status tokenize_draft(PromptBuilder *builder) {
    Draft *draft = &builder->draft;
    int32_t *ids;
    size_t count;
    TRY(draft->status);
    TRY(tokenizer_encode_marked(builder->renderer->tokenizer, draft->text.data,
                                (const uint8_t *)draft->foreign.data, draft->text.length,
                                ENCODE_PARSE_CONTROL, &ids, &count));
    Status status = bytes_append(&builder->tokens, (Span){(const char *)ids, count * sizeof *ids});
    free(ids);
    draft_truncate(draft, 0);
    return status;
}

static json_t *example_calls(void) {
    return json_pack("[{s:s, s:{s:s}}]", "name", "tool_name", "arguments", "argument_name", "value");
}

/* Adds a description of the tools to the system message, for a template that does not list them. The example
 * is in the model's own format. */
static Status describe_tools(const PromptBuilder *builder, json_t *system) {
    Draft text = {0};
    json_t *example = example_calls();
    draft_add_own(&text, span_of("You can call these tools, each described in JSON:\n"));
    for (size_t i = 0; i < json_array_size(builder->request->tools); i++) {
        draft_add_json(&text, json_object_get(json_array_get(builder->request->tools, i), "function"));
        draft_add_own(&text, span_of("\n"));
    }
    draft_add_own(
        &text, span_of("\nTo call one, write its name and arguments like this, and wait for the result:\n"));
    draft_add_calls(&text, builder->dialect, example, 0);
    Status status =
        text.status ? text.status : member_add_paragraph(system, "content", bytes_span(&text.text));
    json_decref(example);
    draft_release(&text);
    return status;
}

/* Marks the example call of describe_tools as our own text. It passed through the template as part of a
 * message, where control tokens would be tokenized as plain text. */
static void trust_example(PromptBuilder *builder) {
    Draft ours = {0};
    Draft *draft = &builder->draft;
    json_t *example = example_calls();
    draft_add_calls(&ours, builder->dialect, example, 0);
    size_t at = span_find(bytes_span(&draft->text), bytes_span(&ours.text));
    if (at < draft->text.length)
        memset(draft->foreign.data + at, 0, ours.text.length);
    json_decref(example);
    draft_release(&ours);
}

static Status fold_system_into_user(json_t *messages) {
    json_t *system = json_array_get(messages, 0);
    TRY(member_add_paragraph(system, "content", member_text(json_array_get(messages, 1), "content")));
    TRY(check_added(json_object_set_new(system, "role", json_string("user"))));
    return check_added(json_array_remove(messages, 1));
}

/* Renders the messages before the first reply, with the tools. What the template cannot take is rewritten:
 * tools become part of the system message, and that becomes part of the user's. */
static Status add_opening(PromptBuilder *builder) {
    const Renderer *renderer = builder->renderer;
    json_t *messages = builder->waiting;
    json_t *tools = builder->request->tools;
    bool has_system = member_is(json_array_get(messages, 0), "role", "system");
    bool described = json_array_size(tools) > 0;
    if (described && renderer->lists_tools && (renderer->takes_system || !has_system)) {
        /* Templates that spell a schema in a notation of their own fail on some schemas. */
        Status status = renderer_add_opening(renderer, messages, tools, &builder->draft);
        if (status != STATUS_INVALID)
            return status;
    }
    if (described && !has_system)
        TRY(check_added(json_array_insert_new(messages, 0, json_pack("{s:s}", "role", "system"))));
    if (described)
        TRY(describe_tools(builder, json_array_get(messages, 0)));
    if ((described || has_system) && !renderer->takes_system)
        TRY(fold_system_into_user(messages));
    TRY(renderer_add_opening(renderer, messages, NULL, &builder->draft));
    if (described)
        trust_example(builder);
    return STATUS_OK;
}

/* Where the dialect's replies write their whole first header, removes its start from the generation prompt.
 * Inkling's first template has it there, and its second does not. */
static void leave_header_to_reply(PromptBuilder *builder) {
    Span start = dialect_mark(builder->dialect, MARK_MESSAGE_START);
    size_t at = draft_find_ending(&builder->draft, start);
    if (at != SIZE_MAX && span_starts(dialect_mark(builder->dialect, MARK_TEXT_OPEN), start))
        draft_truncate(&builder->draft, at);
}

/* Records whether the generation prompt has opened or closed the reasoning. If thinking is off and the
 * template has no switch for that, it closes the reasoning itself. */
static void settle_opening(PromptBuilder *builder) {
    const Dialect *dialect = builder->dialect;
    builder->opening = OPENING_FREE;
    if (dialect_has(dialect, MARK_MESSAGE_BODY)) {
        leave_header_to_reply(builder);
        return;
    }
    if (dialect_has(dialect, MARK_TEXT_CLOSE) &&
        draft_find_ending(&builder->draft, dialect_mark(dialect, MARK_TEXT_OPEN)) != SIZE_MAX) {
        builder->opening = OPENING_TEXT;
        return;
    }
    if (draft_find_ending(&builder->draft, think_start(builder)) != SIZE_MAX)
        builder->opening = OPENING_THINKING;
    else if (draft_find_ending(&builder->draft, dialect_think_end(builder->dialect)) != SIZE_MAX)
        builder->opening = OPENING_ANSWER;
    bool will_think = builder->opening == OPENING_THINKING ||
                      (builder->opening == OPENING_FREE && builder->renderer->always_thinks);
    if (builder->request->thinking == THINKING_OFF && will_think) {
        if (builder->opening == OPENING_FREE)
            add_mark(builder, MARK_THINK_OPEN);
        add_mark(builder, MARK_THINK_CLOSE);
        builder->opening = OPENING_ANSWER;
    }
}

static bool keeps_reasoning(const PromptBuilder *builder) {
    const HistoryRules *history = &builder->renderer->history;
    return builder->answered ? history->keeps_answered_reasoning : history->keeps_reasoning_of_calls;
}

/* Returns the offset of the generation prompt's ending that changes once a reply is answered, or SIZE_MAX if
 * there is none. */
static size_t find_fresh_ending(const PromptBuilder *builder) {
    const HistoryRules *history = &builder->renderer->history;
    Span ending = span_of(history->fresh_ending);
    bool changes = ending.length > 0 || *history->answered_ending;
    return changes && span_ends(bytes_span(&builder->draft.text), ending)
               ? builder->draft.text.length - ending.length
               : SIZE_MAX;
}

/* Adjusts the generation prompt that ends the draft to the reply that will follow it. */
static void start_reply(PromptBuilder *builder) {
    const HistoryRules *history = &builder->renderer->history;
    size_t ending = find_fresh_ending(builder);
    if (builder->answered && ending != SIZE_MAX) {
        draft_truncate(&builder->draft, ending);
        draft_add_own(&builder->draft, span_of(history->answered_ending));
        builder->opening = OPENING_ANSWER;
        return;
    }
    settle_opening(builder);
    builder->passing_bytes = ending == SIZE_MAX ? 0 : builder->draft.text.length - ending;
}

/* Renders the waiting messages, up to where a reply starts. */
static Status add_waiting(PromptBuilder *builder) {
    size_t calls = json_array_size(builder->calls);
    if (builder->started)
        TRY(renderer_add_seam(builder->renderer, calls ? builder->calls : NULL, builder->first_number,
                              builder->waiting, &builder->draft));
    else
        TRY(add_opening(builder));
    builder->started = true;
    builder->first_number += calls;
    json_array_clear(builder->calls);
    json_array_clear(builder->waiting);
    start_reply(builder);
    return builder->draft.status;
}

/* Merges the last two waiting messages if both are the user's and the template wants them to alternate. */
static Status keep_alternating(PromptBuilder *builder, bool always) {
    json_t *waiting = builder->waiting;
    size_t count = json_array_size(waiting);
    json_t *earlier = json_array_get(waiting, count - 2);
    if ((builder->renderer->takes_repeated_user && !always) || !member_is(earlier, "role", "user"))
        return STATUS_OK;
    TRY(member_add_paragraph(earlier, "content", member_text(list_last(waiting), "content")));
    return check_added(json_array_remove(waiting, count - 1));
}

static Status queue_message(PromptBuilder *builder, json_t *message, bool first) {
    if (member_is(message, "role", "system") && !first && !builder->renderer->takes_late_system) {
        Span parts[] = {span_of("<system>\n"), member_text(message, "content"), span_of("\n</system>")};
        TRY(member_set_joined(message, "content", parts, COUNT_OF(parts)));
        TRY(check_added(json_object_set_new(message, "role", json_string("user"))));
    }
    TRY(check_added(json_array_append(builder->waiting, message)));
    return member_is(message, "role", "user") ? keep_alternating(builder, false) : STATUS_OK;
}

static Status queue_result(PromptBuilder *builder, const json_t *call) {
    const json_t *result = json_object_get(call, "result");
    json_t *name = json_object_get(call, "name");
    Span text = result ? member_text(result, "content") : span_of("[no result]");
    size_t number = builder->first_number + json_array_size(builder->calls);
    json_t *id = dialect_numbers_calls(builder->dialect)
                     ? json_sprintf("functions.%s:%zu", json_string_value(name), number)
                     : json_sprintf(CALL_ID_FORMAT, number);
    TRY(check_added(json_array_append_new(builder->calls, json_pack("{s:O, s:o}", "name", name, "id", id))));
    if (!builder->renderer->takes_results) {
        TRY(messages_add_result_as_user(builder->waiting, text));
        return keep_alternating(builder, true);
    }
    return check_added(
        json_array_append_new(builder->waiting, json_pack("{s:s, s:s%, s:O, s:O*}", "role", "tool", "content",
                                                          text.data, text.length, "tool_call_id", id, "name",
                                                          json_object_get(result, "name"))));
}

/* Removes the closed, empty reasoning from the end of the draft. It is in the way of a reply that was made
 * while thinking was on, and now follows a prompt that turns it off. */
static void reopen_thinking(PromptBuilder *builder) {
    Draft *draft = &builder->draft;
    draft_truncate(draft, draft_find_ending(draft, dialect_think_end(builder->dialect)));
    size_t open = draft_find_ending(draft, think_start(builder));
    if (open != SIZE_MAX)
        draft_truncate(draft, open);
    builder->opening = OPENING_FREE;
}

static void write_reasoning(PromptBuilder *builder, Span reasoning) {
    if (reasoning.length && builder->opening == OPENING_ANSWER)
        reopen_thinking(builder);
    bool is_free = builder->opening == OPENING_FREE;
    if (is_free && (reasoning.length || builder->renderer->always_thinks))
        add_mark(builder, MARK_THINK_OPEN);
    else if (builder->opening != OPENING_THINKING && !(is_free && builder->dialect->always_closes_thinking))
        return;
    draft_add_foreign(&builder->draft, reasoning);
    add_mark(builder, MARK_THINK_CLOSE);
}

/* Writes a reply from its parts, in the model's dialect. An `unfinished` reply is one that the model is to
 * continue. */
static void write_reply(PromptBuilder *builder, Span reasoning, Span text, const json_t *calls,
                        bool unfinished) {
    const Dialect *dialect = builder->dialect;
    bool calling = json_array_size(calls) > 0;
    if (calling)
        text = span_trim_end(text);
    if (builder->renderer->pads_text && !span_starts(text, span_of(" ")))
        draft_add_own(&builder->draft, span_of(" "));
    write_reasoning(builder, reasoning);
    if (text.length || dialect_has(dialect, MARK_TEXT_CLOSE) ||
        (!calling && dialect_has(dialect, MARK_MESSAGE_BODY))) {
        bool is_preamble = calling && dialect_has(dialect, MARK_PREAMBLE_OPEN);
        if (builder->opening != OPENING_TEXT)
            add_mark(builder, is_preamble ? MARK_PREAMBLE_OPEN : MARK_TEXT_OPEN);
        bool tagged = reasoning.length && !unfinished;
        if (tagged)
            add_mark(builder, MARK_ANSWER_OPEN);
        draft_add_foreign(&builder->draft, text);
        if (tagged)
            add_mark(builder, MARK_ANSWER_CLOSE);
    }
    if (unfinished)
        return;
    add_mark(builder, MARK_TEXT_CLOSE);
    if (calling && (text.length || dialect->always_leads))
        add_mark(builder, MARK_LEAD);
    draft_add_calls(&builder->draft, dialect, calls, builder->first_number);
    add_mark(builder, MARK_REPLY_CLOSE);
}

/* Reads a message's "tokens" into `ids`, and their spelling into `text`. A final end token is left out, since
 * the template writes one. */
static Status read_ids(const PromptBuilder *builder, const json_t *given, Bytes *ids, Bytes *text) {
    const Tokenizer *tokenizer = builder->renderer->tokenizer;
    size_t count = json_array_size(given);
    for (size_t i = 0; i < count; i++) {
        const json_t *id = json_array_get(given, i);
        if (!json_is_integer(id) || json_integer_value(id) < 0 || json_integer_value(id) > INT32_MAX)
            return FAIL(STATUS_INVALID, "\"tokens\" must be a list of ids");
        int32_t token = (int32_t)json_integer_value(id);
        Span spelling;
        spelling.data = tokenizer_bytes(tokenizer, token, &spelling.length);
        if (i + 1 == count && renderer_is_end(builder->renderer, token))
            break;
        TRY(bytes_append(ids, (Span){(const char *)&token, sizeof token}));
        TRY(bytes_append(text, spelling));
    }
    return STATUS_OK;
}

/* Tells whether a reply that the model made holds reasoning. */
static bool has_reasoning(const PromptBuilder *builder, Span said) {
    Span ending = span_trim(span_of(builder->renderer->history.fresh_ending));
    if (builder->opening == OPENING_THINKING || span_starts(said, think_start(builder)))
        return true;
    /* The prompt for which an answered reply was made may have opened the reasoning, with an ending that has
     * since been removed. */
    bool ending_opened_reasoning = ending.length > 0 &&
                                   !span_ends(ending, dialect_think_end(builder->dialect)) &&
                                   span_ends(think_start(builder), ending);
    return builder->answered && builder->request->thinking != THINKING_OFF && ending_opened_reasoning;
}

/* Adds the marks that a reply lacks because it was cut short. */
static void close_cut_reply(PromptBuilder *builder, Span said, bool thinks) {
    const Dialect *dialect = builder->dialect;
    if (thinks && !dialect_has(dialect, MARK_MESSAGE_BODY) &&
        span_find(said, dialect_think_end(dialect)) == said.length)
        add_mark(builder, MARK_THINK_CLOSE);
    if (span_ends(said, dialect_mark(dialect, MARK_REPLY_CLOSE)))
        return;
    if (dialect_has(dialect, MARK_TEXT_CLOSE) &&
        span_find(said, dialect_mark(dialect, MARK_TEXT_CLOSE)) == said.length) {
        if (builder->opening != OPENING_TEXT &&
            span_find(said, dialect_mark(dialect, MARK_TEXT_OPEN)) == said.length)
            add_mark(builder, MARK_TEXT_OPEN);
        add_mark(builder, MARK_TEXT_CLOSE);
    }
    add_mark(builder, MARK_REPLY_CLOSE);
}

/* Adds the tokens that the model made, and closes what they left open. With
 * `only_if_kept`, it declines tokens that hold reasoning for which the template has no place here. */
static Status splice_reply(PromptBuilder *builder, const json_t *tokens, bool only_if_kept, bool *spliced) {
    Bytes ids = {0};
    Bytes text = {0};
    Status status = read_ids(builder, tokens, &ids, &text);
    Span said = span_trim_start(bytes_span(&text));
    bool thinks = has_reasoning(builder, said);
    *spliced = !(only_if_kept && thinks && !keeps_reasoning(builder));
    if (status == STATUS_OK && *spliced)
        status = tokenize_draft(builder);
    if (status == STATUS_OK && *spliced)
        status = bytes_append(&builder->tokens, bytes_span(&ids));
    if (*spliced)
        close_cut_reply(builder, said, thinks);
    free(ids.data);
    free(text.data);
    return status;
}

/* To a template that knows nothing of reasoning, a <think> block in a message is text like any other. */
static Span kept_reasoning(const PromptBuilder *builder, const json_t *reply) {
    bool is_text = json_object_get(reply, "thinks_in_text") && !builder->renderer->may_think;
    return keeps_reasoning(builder) || is_text ? member_text(reply, "reasoning") : span_of("");
}

/* Where a turn makes one call at most, each further call becomes a turn of its own. */
static Status add_calls_singly(PromptBuilder *builder, const json_t *reply) {
    const json_t *calls = json_object_get(reply, "calls");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        TRY(add_waiting(builder));
        json_t *one = json_pack("[O]", json_array_get(calls, i));
        const json_t *words = i == 0 ? reply : NULL;
        write_reply(builder, kept_reasoning(builder, words), member_text(words, "content"), one, false);
        json_decref(one);
        TRY(queue_result(builder, json_array_get(calls, i)));
    }
    return STATUS_OK;
}

static Status add_reply(PromptBuilder *builder, const json_t *reply) {
    const json_t *calls = json_object_get(reply, "calls");
    const json_t *tokens = json_object_get(reply, "tokens");
    if (builder->dialect->single_call && json_array_size(calls) > 1)
        return add_calls_singly(builder, reply);
    /* A message that is only tokens cannot be written in any other way. */
    bool has_words = member_text(reply, "content").length > 0 || json_array_size(calls) > 0;
    if (tokens && !has_words)
        builder->answered = false;
    TRY(add_waiting(builder));
    bool spliced = false;
    if (tokens)
        TRY(splice_reply(builder, tokens, has_words, &spliced));
    if (!spliced)
        write_reply(builder, kept_reasoning(builder, reply), member_text(reply, "content"), calls, false);
    for (size_t i = 0; i < json_array_size(calls); i++)
        TRY(queue_result(builder, json_array_get(calls, i)));
    return STATUS_OK;
}

static Status add_messages(PromptBuilder *builder, const json_t *messages) {
    const json_t *last = list_last(messages);
    bool continued = member_is(last, "role", "assistant") && !json_array_size(json_object_get(last, "calls"));
    size_t last_question = 0;
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (member_is(json_array_get(messages, i), "role", "user"))
            last_question = i;
    /* A final reply that the model is to continue is written after the loop. */
    size_t finished = json_array_size(messages);
    if (continued)
        finished--;
    for (size_t i = 0; i < finished; i++) {
        json_t *message = json_array_get(messages, i);
        builder->answered = i < last_question;
        TRY(member_is(message, "role", "assistant") ? add_reply(builder, message)
                                                    : queue_message(builder, message, i == 0));
    }
    builder->answered = false;
    TRY(add_waiting(builder));
    if (continued && member_text(last, "content").length) {
        write_reply(builder, member_text(last, "reasoning"), member_text(last, "content"), NULL, true);
        builder->opening = OPENING_MIDWAY;
    }
    return tokenize_draft(builder);
}

/* Returns how many of the prompt's tokens come before its passing bytes, and so will begin later prompts too.
 */
static size_t count_lasting(const PromptBuilder *builder, const TurnPrompt *prompt) {
    size_t count = prompt->count;
    size_t passed = 0;
    while (count > 0 && passed < builder->passing_bytes) {
        size_t length;
        count--;
        tokenizer_bytes(builder->renderer->tokenizer, prompt->tokens[count], &length);
        passed += length;
    }
    return count;
}

Status prompt_build(const Renderer *renderer, const ChatRequest *request, TurnPrompt *prompt) {
    PromptBuilder builder = {.renderer = renderer,
                             .request = request,
                             .dialect = renderer->dialect,
                             .waiting = json_array(),
                             .calls = json_array()};
    json_t *messages;
    Status status = messages_normalise(request->messages, &messages);
    if (status == STATUS_OK)
        status = add_messages(&builder, messages);
    *prompt = (TurnPrompt){.tokens = (int32_t *)builder.tokens.data,
                           .count = builder.tokens.length / sizeof(int32_t),
                           .opening = builder.opening};
    prompt->lasting = count_lasting(&builder, prompt);
    json_decref(messages);
    json_decref(builder.waiting);
    json_decref(builder.calls);
    draft_release(&builder.draft);
    return status;
}
