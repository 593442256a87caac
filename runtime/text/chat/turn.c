#include "runtime/text/chat/turn.h"

#include <stdlib.h>

#include "io/base/basics.h"
#include "io/base/shortage.h"
#include "runtime/api.h"
#include "runtime/text/grammar/matcher.h"

_Static_assert((int)OFFLOAD_EVENT_STOP == (int)EVENT_STOP, "enums have drifted apart");

bool turn_is_end(const offload_turn *turn, int32_t token) {
    return turn->renderer.dialect ? renderer_is_end(&turn->renderer, token)
                                  : tokenizer_is_end(turn->tokenizer, token);
}

static const SpelledDialect *reply_dialects(const offload_turn *turn) {
    return turn->renderer.dialect ? &turn->spelled : NULL;
}

static Status build_prompt(offload_turn *turn, const offload_vocab *vocab,
                           const offload_turn_options *options) {
    const ChatTemplate *chat;
    TRY(vocab_choose_template(vocab, options->chat_template, &turn->custom, &chat));
    TRY(renderer_start(&turn->renderer, chat, turn->tokenizer, &turn->request,
                       options->time ? options->time : time(NULL)));
    TRY(dialect_spell(turn->renderer.dialect, turn->tokenizer, &turn->spelled));
    TRY(prompt_build(&turn->renderer, &turn->request, &turn->prompt));
    /* A turn may wait long in a queue, and the messages are most of its size. */
    json_object_del(turn->request.whole, "messages");
    turn->request.messages = NULL;
    return STATUS_OK;
}

/* Joins the names of the schema keywords that the grammar does not enforce, for offload_turn_unenforced. */
static Status list_unenforced(offload_turn *turn, json_t *keywords) {
    const char *keyword;
    json_t *value;
    json_object_foreach(keywords, keyword, value) {
        TRY(bytes_append(&turn->unenforced, span_of(turn->unenforced.length ? ", " : "")));
        TRY(bytes_append(&turn->unenforced, span_of(keyword)));
    }
    return bytes_append(&turn->unenforced, (Span){"", 1});
}

static Status build_grammar(offload_turn *turn, const offload_vocab *vocab) {
    const ChatRequest *request = &turn->request;
    ReplyShape shape = {.request = request,
                        .dialects = reply_dialects(turn),
                        .tokenizer = turn->tokenizer,
                        .opening = turn->prompt.opening,
                        .may_think = turn->renderer.may_think};
    json_t *unenforced = json_object();
    bool needed = request_restricts_answer(request) || request->thinking_budget >= 0 ||
                  json_array_size(request->callable) > 0;
    Status status = needed ? vocab_trie(vocab, &turn->trie) : STATUS_OK;
    if (status == STATUS_OK && needed)
        status = reply_grammar_build(&shape, turn->trie, unenforced, &turn->grammar);
    if (status == STATUS_OK)
        status = list_unenforced(turn, unenforced);
    json_decref(unenforced);
    return status;
}

static Status start(offload_turn *turn, const offload_vocab *vocab, const offload_turn_options *given) {
    offload_turn_options options;
    const ChatRequest *request = &turn->request;
    TRY(vocab_check(vocab));
    TRY(struct_import(&options, sizeof options, given, "offload_turn_options"));
    TRY(request_parse(options.request ? options.request : "{}", &turn->request));
    turn->tokenizer = vocab->tokenizer;
    turn->prompt.opening = OPENING_MIDWAY;
    if (request->messages)
        TRY(build_prompt(turn, vocab, &options));
    TRY(build_grammar(turn, vocab));
    /* A space that a grammar asks for is part of the answer. */
    bool keeps_space = turn->prompt.opening == OPENING_MIDWAY || request->gbnf || request->regex;
    detokenizer_start(&turn->detokenizer, turn->tokenizer, keeps_space ? 0 : DECODE_TEXT_START);
    TRY(bytes_reserve(&turn->spelled_reply, request->gbnf || request->regex ? 8 * KIB : 0));
    return parser_start(
        &turn->parser,
        &(ParserOptions){.dialects = reply_dialects(turn),
                         .tools = json_array_size(request->callable) ? request->callable : NULL,
                         .stops = request->stops,
                         .schema = request->schema,
                         .opening = turn->prompt.opening,
                         .may_think = turn->renderer.may_think,
                         .verbatim = request_restricts_text(request),
                         .needs_call = request->choice == CHOICE_REQUIRED,
                         .one_call = request->one_call});
}

offload_status offload_turn_create(const offload_vocab *vocab, const offload_turn_options *options,
                                   offload_turn **turn) {
    uint64_t shortages = shortage_count();
    *turn = calloc(1, sizeof **turn);
    Status status =
        unless_short_of_memory(shortages, *turn ? start(*turn, vocab, options) : FAIL_NO_MEMORY());
    if (status != STATUS_OK) {
        offload_turn_destroy(*turn);
        *turn = NULL;
    }
    return public_status(status);
}

void offload_turn_destroy(offload_turn *turn) {
    if (!turn)
        return;
    parser_release(&turn->parser);
    free(turn->unenforced.data);
    free(turn->spelled_reply.data);
    grammar_release(&turn->grammar);
    free(turn->prompt.tokens);
    spelled_dialect_release(&turn->spelled);
    renderer_release(&turn->renderer);
    chat_template_destroy(turn->custom);
    request_release(&turn->request);
    free(turn);
}

const int32_t *offload_turn_prompt(const offload_turn *turn, size_t *count) {
    *count = turn->prompt.count;
    return turn->prompt.tokens;
}

size_t offload_turn_lasting_tokens(const offload_turn *turn) {
    return turn->prompt.lasting;
}

size_t offload_turn_memory(const offload_turn *turn) {
    /* These are allowances, not counts: for jansson's tree per character of JSON, for a compiled template per
     * character of its source, and for the parser's buffers. */
    enum { TREE_BYTES_PER_CHARACTER = 12, TEMPLATE_BYTES_PER_CHARACTER = 40, PARSER_BYTES = 32 << 10 };
    const Grammar *grammar = &turn->grammar;
    size_t request = json_dumpb(turn->request.whole, NULL, 0, JSON_COMPACT) * TREE_BYTES_PER_CHARACTER;
    size_t custom =
        turn->custom ? strlen(chat_template_source(turn->custom)) * TEMPLATE_BYTES_PER_CHARACTER : 0;
    return sizeof *turn + PARSER_BYTES + request + custom + turn->prompt.count * sizeof(int32_t) +
           grammar->nodes.capacity + grammar->links.capacity + grammar->text.capacity +
           grammar->text.length * sizeof *grammar->text_costs;
}

const char *offload_turn_unenforced(const offload_turn *turn) {
    return turn->unenforced.data[0] ? turn->unenforced.data : NULL;
}

/* Passes on what the detokenizer holds back of an unfinished character. */
static Status end_character(offload_turn *turn) {
    Span text;
    text.data = detokenizer_flush(&turn->detokenizer, &text.length);
    return text.length ? parser_push(&turn->parser, text, false) : STATUS_OK;
}

static Status finish(offload_turn *turn, Ending ending) {
    TRY(end_character(turn));
    return parser_finish(&turn->parser, ending);
}

/* Checks a finished reply against the grammar. Sampling lets a reply end where no token can continue it, so
 * an end token does not prove that it matches. */
static Status check_against_grammar(const offload_turn *turn) {
    Matcher *matcher;
    TRY(matcher_create(&turn->grammar, &matcher));
    bool whole = matcher_advance(matcher, bytes_span(&turn->spelled_reply)) && matcher_cost(matcher) == 0;
    matcher_destroy(matcher);
    return whole ? STATUS_OK
                 : FAIL(STATUS_INVALID, "the model's answer does not match the \"%s\"",
                        turn->request.gbnf ? "grammar" : "regex");
}

static Status push(offload_turn *turn, int32_t token) {
    bool checks = (turn->request.gbnf || turn->request.regex) && !turn->parser.events.closed;
    if (turn_is_end(turn, token)) {
        if (checks)
            TRY(check_against_grammar(turn));
        return finish(turn, ENDING_TURN);
    }
    char spelling[TOKEN_MAX_BYTES + 2];
    if (checks)
        TRY(bytes_append(&turn->spelled_reply,
                         (Span){spelling, trie_spell(turn->tokenizer, token, spelling)}));
    Span text;
    bool control = tokenizer_is_control(turn->tokenizer, token);
    if (control)
        TRY(end_character(turn));
    text.data = control ? tokenizer_bytes(turn->tokenizer, token, &text.length)
                        : detokenizer_push(&turn->detokenizer, token, &text.length);
    /* A control token whose spelling is not text is no marker, and could not be shown. */
    if (control && utf8_valid_length(text) < text.length)
        return STATUS_OK;
    return parser_push(&turn->parser, text, control);
}

offload_status offload_turn_push(offload_turn *turn, int32_t token) {
    uint64_t shortages = shortage_count();
    return public_status(unless_short_of_memory(shortages, push(turn, token)));
}

offload_status offload_turn_flush(offload_turn *turn) {
    uint64_t shortages = shortage_count();
    return public_status(unless_short_of_memory(shortages, finish(turn, ENDING_CUT)));
}

bool offload_turn_next_event(offload_turn *turn, offload_event *event) {
    Event next;
    if (!events_next(&turn->parser.events, &next))
        return false;
    offload_event ours = {.size = sizeof ours,
                          .kind = (offload_event_kind)next.kind,
                          .text = next.text.data,
                          .length = next.text.length,
                          .name = next.name,
                          .cuts_short = next.kind == EVENT_STOP && request_restricts_answer(&turn->request)};
    return struct_export(event, &ours, sizeof ours, "offload_event") == STATUS_OK;
}
