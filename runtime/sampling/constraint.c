#include "runtime/sampling/constraint.h"

#include <math.h>
#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/text/chat/turn.h"
#include "runtime/text/generation_config.h"
#include "runtime/text/grammar/forced.h"

struct Constraint {
    const offload_turn *turn;
    int32_t banned;   /* the token that opens a tool call, if no call may be made */
    Matcher *matcher; /* NULL if there is no grammar, only a banned token */
    /* The grammar covers the whole answer. Otherwise it covers only tool calls and the end of the thinking.
     */
    bool binding;
    size_t call; /* the `start` of the open call that the matcher is following, or 0 */
    /* That call has matched the grammar so far. The token that opened it was sampled freely, so it may not.
     */
    bool call_is_sound;
    bool *allowed;          /* for each token, whether it may come next */
    uint32_t thinking_room; /* tokens left before the thinking must end */
    int32_t ends[MAX_END_TOKENS];
    uint32_t end_count;
};

static int32_t banned_token(const offload_turn *turn) {
    const ChatRequest *request = &turn->request;
    if (request->choice != CHOICE_NONE || !json_array_size(request->tools))
        return NO_TOKEN;
    return tokenizer_find_added(turn->tokenizer, dialect_mark(turn->renderer.dialect, MARK_OPENER).data);
}

static Status start_matching(Constraint *constraint, uint32_t max_tokens) {
    const offload_turn *turn = constraint->turn;
    constraint->binding = request_restricts_answer(&turn->request);
    /* A quarter of the tokens is kept for an answer that has to come. */
    uint32_t share =
        constraint->binding && max_tokens > 0 ? max_tokens - 1 - (max_tokens - 1) / 4 : UINT32_MAX;
    constraint->thinking_room = (uint32_t)min_u64((uint64_t)turn->request.thinking_budget, share);
    for (int32_t token = 0; token < tokenizer_size(turn->tokenizer) && constraint->end_count < MAX_END_TOKENS;
         token++)
        if (turn_is_end(turn, token))
            constraint->ends[constraint->end_count++] = token;
    constraint->allowed = calloc(turn->trie->vocab_size + 1, sizeof(bool));
    if (!constraint->allowed)
        return FAIL_NO_MEMORY();
    return matcher_create(&turn->grammar, &constraint->matcher);
}

Status constraint_create(const offload_turn *turn, uint32_t max_tokens, Constraint **out) {
    *out = NULL;
    if (!turn || (!turn->trie && banned_token(turn) == NO_TOKEN))
        return STATUS_OK;
    Constraint *constraint = calloc(1, sizeof *constraint);
    if (!constraint)
        return FAIL_NO_MEMORY();
    constraint->turn = turn;
    constraint->banned = banned_token(turn);
    Status status = turn->trie ? start_matching(constraint, max_tokens) : STATUS_OK;
    if (status == STATUS_OK)
        *out = constraint;
    else
        constraint_destroy(constraint);
    return status;
}

void constraint_destroy(Constraint *constraint) {
    if (!constraint)
        return;
    matcher_destroy(constraint->matcher);
    free(constraint->allowed);
    free(constraint);
}

/* Fills constraint->allowed. With `ends_thinking`, only tokens that bring the end of the thinking nearer are
 * allowed; there always is one. End tokens are allowed once the grammar is complete, or if nothing else is.
 */
static void choose_tokens(Constraint *constraint, bool ends_thinking, uint32_t count) {
    uint32_t cost = matcher_cost(constraint->matcher);
    bool *allowed = constraint->allowed;
    matcher_mask(constraint->matcher, constraint->turn->trie,
                 ends_thinking ? subtract(cost, 1) : COST_INFINITE, allowed);
    for (uint32_t i = 0; i < constraint->end_count; i++)
        allowed[constraint->ends[i]] = false;
    bool may_end = cost == 0 || !memchr(allowed, true, count);
    for (uint32_t i = 0; i < constraint->end_count; i++)
        allowed[constraint->ends[i]] = may_end;
}

/* Returns whether the reply is inside a tool call that the matcher can follow. The parser knows where calls
 * begin and end, and the matcher is restarted for each new one. */
static bool follows_open_call(Constraint *constraint) {
    OpenCall open = constraint->turn->parser.open_call;
    if (open.start == 0)
        return false;
    if (open.start != constraint->call) {
        constraint->call = open.start;
        matcher_restart(constraint->matcher, constraint->turn->grammar.call_root);
        constraint->call_is_sound = open.text.length > 0 && matcher_advance(constraint->matcher, open.text);
    }
    return constraint->call_is_sound;
}

bool constraint_apply(Constraint *constraint, float *logits, uint32_t count) {
    Matcher *matcher = constraint->matcher;
    bool in_call = matcher && !constraint->binding && follows_open_call(constraint);
    bool ends_thinking = matcher && constraint->thinking_room == 0 && matcher_in_thought(matcher);
    if (!constraint->binding && !in_call && !ends_thinking) {
        if ((uint32_t)constraint->banned < count)
            logits[constraint->banned] = -INFINITY;
        return false;
    }
    uint32_t known = (uint32_t)min_u64(count, constraint->turn->trie->vocab_size);
    choose_tokens(constraint, ends_thinking, known);
    /* A table avoids a branch for each token of the vocabulary. */
    static const float penalties[] = {[false] = -INFINITY, [true] = 0};
    const bool *allowed = constraint->allowed;
    for (uint32_t i = 0; i < known; i++)
        logits[i] += penalties[allowed[i]];
    for (uint32_t i = known; i < count; i++)
        logits[i] = -INFINITY;
    return true;
}

void constraint_accept(Constraint *constraint, int32_t token) {
    char spelling[TOKEN_MAX_BYTES + 2];
    if (!constraint->matcher)
        return;
    if (constraint->thinking_room > 0 && matcher_in_thought(constraint->matcher))
        constraint->thinking_room--;
    Span text = {spelling, trie_spell(constraint->turn->tokenizer, token, spelling)};
    /* Free thinking may hold control tokens that the grammar does not know. */
    Span close = dialect_mark(constraint->turn->spelled.each, MARK_THINK_CLOSE);
    bool stray = !constraint->binding && text.length && text.data[0] == CONTROL_OPEN &&
                 span_find(close, text) == close.length && matcher_in_thought(constraint->matcher);
    if (!stray)
        matcher_advance(constraint->matcher, text);
}

size_t constraint_forced_tokens(const Constraint *constraint, int32_t *tokens, size_t capacity) {
    const offload_turn *turn = constraint->turn;
    /* The matcher follows a call only once a token has been sampled inside it. */
    bool in_call = constraint->call_is_sound && turn->parser.open_call.start == constraint->call;
    if (!constraint->binding && !in_call)
        return 0;
    return forced_tokens(constraint->matcher, turn->tokenizer, tokens, capacity);
}
