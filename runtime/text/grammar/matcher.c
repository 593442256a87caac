#include "runtime/text/grammar/matcher.h"

#include <stdlib.h>

#include "io/base/basics.h"

/* The sizes of the matcher's tables. Larger ones take more memory and are cleared less often. The ids of
 * frames and states must fit in 16 bits. */
enum { MAX_FRAMES = 1 << 15, MAX_STATES = 1 << 11, MAX_THREADS = 1 << 17, MAX_STATE_THREADS = 1 << 13 };
/* The limits on the work for one byte. A grammar that needs more loses some continuations, as it does when
 * the threads run out. */
enum { MAX_EXPANSION_DEPTH = 2048, MAX_EXPANSIONS = 1 << 17 };
enum { STATE_UNKNOWN, STATE_DEAD, FIRST_STATE };
enum { FRAME_BOTTOM, FRAME_NONE = MAX_FRAMES };

/* The top of a stack of rules, which stands for the whole stack. Equal stacks share one frame, and a frame's
 * id is higher than its parent's. */
typedef struct {
    Rule rule;
    uint32_t done, parent;
    uint32_t cost;    /* of finishing every rule on the stack */
    uint32_t listed;  /* the last round in which it became a thread */
    uint32_t resumed; /* the last round in which the rule above it ended */
} StackFrame;

/* A range of Matcher.threads. Each thread is a frame whose rule consumes a byte next, or FRAME_BOTTOM if the
 * text may end here. */
typedef struct {
    uint32_t first, count;
} MatcherState;

struct Matcher {
    const Grammar *grammar;
    uint32_t frame_count, state_count, thread_count;
    uint32_t round;    /* counts the times that a state has been computed */
    uint32_t gathered; /* threads of the state that is being made, which follow all others */
    uint32_t depth, expansions;
    uint16_t current;
    uint32_t costs[MAX_STATES];
    MatcherState states[MAX_STATES];
    uint16_t state_index[2 * MAX_STATES], frame_index[2 * MAX_FRAMES]; /* hash tables; 0 is free */
    StackFrame frames[MAX_FRAMES];
    uint16_t threads[MAX_THREADS];
    uint16_t next[MAX_STATES][256];
};

/* Hashes an integer, with multipliers from SplitMix64. */
static uint32_t mix(uint64_t value) {
    value *= 0x9E3779B97F4A7C15u;
    return (uint32_t)((value ^ value >> 29) * 0xBF58476D1CE4E5B9u >> 32);
}

static uint32_t frame_hash(Rule rule, uint32_t done, uint32_t parent) {
    return mix((uint64_t)rule << 40 ^ (uint64_t)done << 16 ^ parent);
}

/* Returns the frame for a rule on top of the stack `parent`, or FRAME_NONE if there is no room. */
static uint32_t push(Matcher *matcher, Rule rule, uint32_t done, uint32_t parent) {
    if (parent == FRAME_NONE)
        return FRAME_NONE;
    uint32_t slot = frame_hash(rule, done, parent);
    for (; matcher->frame_index[slot % (2 * MAX_FRAMES)] != 0; slot++) {
        uint32_t id = matcher->frame_index[slot % (2 * MAX_FRAMES)];
        const StackFrame *frame = &matcher->frames[id];
        if (frame->rule == rule && frame->done == done && frame->parent == parent)
            return id;
    }
    /* No token starts inside a control token, so the cost there is infinite. The frame is still needed. */
    uint64_t cost = min_u64(
        (uint64_t)grammar_cost(matcher->grammar, rule, done) + matcher->frames[parent].cost, COST_INFINITE);
    if (matcher->frame_count == MAX_FRAMES)
        return FRAME_NONE;
    uint32_t id = matcher->frame_count++;
    matcher->frame_index[slot % (2 * MAX_FRAMES)] = (uint16_t)id;
    matcher->frames[id] = (StackFrame){.rule = rule, .done = done, .parent = parent, .cost = (uint32_t)cost};
    return id;
}

/* Adds a thread to the state that is being computed. If there is no room it is dropped, which loses some
 * continuations but never allows a wrong one. */
static void gather(Matcher *matcher, uint32_t id) {
    if (id == FRAME_NONE || matcher->frames[id].listed == matcher->round ||
        matcher->gathered == MAX_STATE_THREADS || matcher->thread_count + matcher->gathered == MAX_THREADS)
        return;
    matcher->frames[id].listed = matcher->round;
    matcher->threads[matcher->thread_count + matcher->gathered] = (uint16_t)id;
    matcher->gathered++;
}

static void expand(Matcher *matcher, Rule rule, uint32_t done, uint32_t rest);

/* Follows the links that leave room to end within the text's lengths. Returns whether it may end here. */
static bool expand_state(Matcher *matcher, const GrammarNode *node, uint32_t done, uint32_t rest) {
    const Grammar *grammar = matcher->grammar;
    const StateLengths *own = node_lengths(grammar, node);
    /* Once no limit depends on the count of characters it stops, since each count makes new states. */
    uint32_t next = done < own->least || own->most != REPEAT_UNBOUNDED ? done + 1 : done;
    uint32_t count;
    const Transition *links = node_links(grammar, node, &count);
    for (const Transition *link = links; link < links + count; link++) {
        const StateLengths *target = node_lengths(grammar, grammar_node(grammar, link->target));
        if (next + target->shortest <= own->most && next + target->longest >= own->least)
            expand(matcher, link->rule, 0, push(matcher, link->target, next, rest));
    }
    return own->shortest == 0 && done >= own->least;
}

/* Follows each member that may come next. Returns whether all the required ones are written. */
static bool expand_members(Matcher *matcher, Rule rule, uint32_t written, uint32_t rest) {
    const GrammarNode *node = grammar_node(matcher->grammar, rule);
    Rule between = written ? node->first : RULE_EMPTY;
    bool complete = true;
    uint32_t count;
    const Transition *members = node_links(matcher->grammar, node, &count);
    for (uint32_t i = 0; i <= count; i++) {
        Rule member = i < count ? members[i].rule : node->second;
        if ((i < count && (written >> i & 1)) ||
            grammar_node(matcher->grammar, member)->cost == COST_INFINITE)
            continue;
        complete &= i == count || !members[i].required;
        expand(matcher, between, 0, push(matcher, member, 0, push(matcher, rule, written | 1u << i, rest)));
    }
    return complete;
}

/* Does the work of expand. It loops on the last alternative of each node, and recurses only for the
 * others. */
static void follow(Matcher *matcher, Rule rule, uint32_t done, uint32_t rest) {
    while (rest != FRAME_NONE && matcher->expansions++ < MAX_EXPANSIONS) {
        const GrammarNode *node = grammar_node(matcher->grammar, rule);
        StackFrame *frame = &matcher->frames[rest];
        switch (node->cost == COST_INFINITE ? NODE_NEVER : node->kind) {
        case NODE_NEVER: return;
        case NODE_RANGE:
        case NODE_TEXT: gather(matcher, push(matcher, rule, done, rest)); return;
        case NODE_BOTH:
            rest = push(matcher, node->second, 0, rest);
            rule = node->first;
            break;
        case NODE_EITHER:
            if (node->first != RULE_NEVER)
                expand(matcher, node->first, 0, rest);
            rule = node->second;
            break;
        case NODE_REPEAT:
            if (done < node->high) {
                bool counts = done < node->low || node->high != REPEAT_UNBOUNDED;
                expand(matcher, node->first, 0, push(matcher, rule, counts ? done + 1 : done, rest));
            }
            rule = done < node->low ? RULE_NEVER : RULE_EMPTY;
            break;
        case NODE_STATE: rule = expand_state(matcher, node, done, rest) ? RULE_EMPTY : RULE_NEVER; break;
        case NODE_MEMBERS: rule = expand_members(matcher, rule, done, rest) ? RULE_EMPTY : RULE_NEVER; break;
        case NODE_EMPTY:
            if (rest == FRAME_BOTTOM)
                gather(matcher, FRAME_BOTTOM);
            if (rest == FRAME_BOTTOM || frame->resumed == matcher->round)
                return;
            frame->resumed = matcher->round;
            rule = frame->rule;
            done = frame->done;
            rest = frame->parent;
            continue;
        }
        done = 0;
    }
}

/* Gathers every way in which the rest of a rule, and then the stack `rest`, can take its next byte. */
static void expand(Matcher *matcher, Rule rule, uint32_t done, uint32_t rest) {
    if (matcher->depth == MAX_EXPANSION_DEPTH)
        return;
    matcher->depth++;
    follow(matcher, rule, done, rest);
    matcher->depth--;
}

static bool holds_gathered(const Matcher *matcher, const MatcherState *state) {
    bool same = state->count == matcher->gathered;
    for (uint32_t i = 0; same && i < state->count; i++)
        same = matcher->frames[matcher->threads[state->first + i]].listed == matcher->round;
    return same;
}

static void start_round(Matcher *matcher) {
    matcher->round++;
    matcher->gathered = matcher->expansions = 0;
}

/* Returns the state that has the gathered threads, which is added if it is new. */
static uint16_t end_round(Matcher *matcher) {
    uint32_t slot = 0;
    uint32_t cost = COST_INFINITE;
    for (uint32_t i = 0; i < matcher->gathered; i++) {
        uint16_t thread = matcher->threads[matcher->thread_count + i];
        slot += mix(thread);
        cost = (uint32_t)min_u64(cost, matcher->frames[thread].cost);
    }
    for (; matcher->state_index[slot % (2 * MAX_STATES)] != 0; slot++) {
        uint16_t known = matcher->state_index[slot % (2 * MAX_STATES)];
        if (holds_gathered(matcher, &matcher->states[known]))
            return known;
    }
    if (matcher->gathered == 0 || matcher->state_count == MAX_STATES)
        return STATE_DEAD;
    uint16_t id = (uint16_t)matcher->state_count++;
    matcher->state_index[slot % (2 * MAX_STATES)] = id;
    matcher->states[id] = (MatcherState){matcher->thread_count, matcher->gathered};
    matcher->costs[id] = cost;
    matcher->thread_count += matcher->gathered;
    memset(matcher->next[id], 0, sizeof matcher->next[id]);
    return id;
}

/* A range that includes both of its ends. */
typedef struct {
    uint32_t low, high;
} ByteValues;

/* Returns the bytes that a thread other than FRAME_BOTTOM can take next. */
static ByteValues next_bytes(const Matcher *matcher, const StackFrame *frame) {
    const GrammarNode *node = grammar_node(matcher->grammar, frame->rule);
    if (node->kind != NODE_TEXT)
        return (ByteValues){node->low, node->high};
    uint8_t byte = (uint8_t)matcher->grammar->text.data[node->low + frame->done];
    return (ByteValues){byte, byte};
}

/* Gathers the threads that follow a state on this byte. Returns the neighbouring bytes that every thread
 * treats in the same way. */
static ByteValues gather_after(Matcher *matcher, MatcherState state, uint32_t byte) {
    ByteValues alike = {0, UINT8_MAX};
    start_round(matcher);
    for (uint32_t i = 0; i < state.count; i++) {
        const StackFrame *frame = &matcher->frames[matcher->threads[state.first + i]];
        if (frame == &matcher->frames[FRAME_BOTTOM])
            continue;
        ByteValues taken = next_bytes(matcher, frame);
        if (byte < taken.low) {
            alike.high = (uint32_t)min_u64(alike.high, taken.low - 1);
        } else if (byte > taken.high) {
            alike.low = (uint32_t)max_u64(alike.low, taken.high + 1);
        } else {
            alike.low = (uint32_t)max_u64(alike.low, taken.low);
            alike.high = (uint32_t)min_u64(alike.high, taken.high);
            const GrammarNode *node = grammar_node(matcher->grammar, frame->rule);
            bool finished = node->kind != NODE_TEXT || node->low + frame->done + 1 == node->high;
            expand(matcher, finished ? RULE_EMPTY : frame->rule, frame->done + 1, frame->parent);
        }
    }
    return alike;
}

/* Computes the state that follows `from` on this byte, and caches it for all the bytes that are alike. */
static uint16_t learn_step(Matcher *matcher, uint16_t from, uint32_t byte) {
    ByteValues alike = gather_after(matcher, matcher->states[from], byte);
    uint16_t to = end_round(matcher);
    for (uint32_t other = alike.low; other <= alike.high; other++)
        matcher->next[from][other] = to;
    return to;
}

static inline uint16_t step(Matcher *matcher, uint16_t from, uint8_t byte) {
    uint16_t to = matcher->next[from][byte];
    return to != STATE_UNKNOWN ? to : learn_step(matcher, from, byte);
}

/* Empties the tables, except for the current state. Its frames are pushed again in the order of their ids, so
 * none is overwritten before it is read. */
static void forget(Matcher *matcher) {
    MatcherState kept = matcher->states[matcher->current];
    StackFrame *frames = matcher->frames;
    uint32_t count = matcher->frame_count;
    start_round(matcher);
    for (uint32_t i = 0; i < kept.count; i++)
        for (uint32_t id = matcher->threads[kept.first + i]; id && frames[id].listed != matcher->round;
             id = frames[id].parent)
            frames[id].listed = matcher->round;
    memset(matcher->frame_index, 0, sizeof matcher->frame_index);
    memset(matcher->state_index, 0, sizeof matcher->state_index);
    matcher->frame_count = 1;
    matcher->state_count = FIRST_STATE;
    matcher->thread_count = 0;
    /* The table of steps is forgotten too, so it has room for the frames' new numbers. */
    uint16_t *renamed = (uint16_t *)matcher->next + FIRST_STATE * 256;
    renamed[FRAME_BOTTOM] = FRAME_BOTTOM;
    for (uint32_t id = 1; id < count; id++)
        if (frames[id].listed == matcher->round)
            renamed[id] =
                (uint16_t)push(matcher, frames[id].rule, frames[id].done, renamed[frames[id].parent]);
    for (uint32_t i = 0; i < kept.count; i++)
        gather(matcher, renamed[matcher->threads[kept.first + i]]);
    matcher->current = end_round(matcher);
}

void matcher_restart(Matcher *matcher, Rule root) {
    matcher->current = STATE_DEAD;
    forget(matcher);
    start_round(matcher);
    expand(matcher, root, 0, FRAME_BOTTOM);
    matcher->current = end_round(matcher);
}

Status matcher_create(const Grammar *grammar, Matcher **out) {
    Matcher *matcher = *out = calloc(1, sizeof *matcher);
    if (!matcher)
        return FAIL_NO_MEMORY();
    matcher->grammar = grammar;
    matcher->costs[STATE_DEAD] = COST_INFINITE;
    matcher_restart(matcher, grammar->root);
    return STATUS_OK;
}

void matcher_destroy(Matcher *matcher) {
    free(matcher);
}

bool matcher_advance(Matcher *matcher, Span text) {
    for (size_t i = 0; i < text.length; i++) {
        matcher->current = step(matcher, matcher->current, (uint8_t)text.data[i]);
        if (matcher->frame_count > MAX_FRAMES / 2 || matcher->state_count > MAX_STATES / 2 ||
            matcher->thread_count > MAX_THREADS / 2)
            forget(matcher);
    }
    return matcher->current != STATE_DEAD;
}

uint32_t matcher_cost(const Matcher *matcher) {
    return matcher->costs[matcher->current];
}

bool matcher_in_thought(const Matcher *matcher) {
    MatcherState state = matcher->states[matcher->current];
    for (uint32_t i = 0; i < state.count; i++) {
        Rule rule = matcher->frames[matcher->threads[state.first + i]].rule;
        if (rule >= matcher->grammar->thought_start && rule < matcher->grammar->thought_end)
            return true;
    }
    return false;
}

void matcher_mask(Matcher *matcher, const Trie *trie, uint32_t limit, bool *allowed) {
    uint16_t path[TRIE_MAX_DEPTH + 1] = {matcher->current};
    const TrieNode *nodes = trie->nodes;
    limit = (uint32_t)min_u64(limit, COST_INFINITE - 1);
    memset(allowed, 0, trie->vocab_size + 1);
    for (uint32_t at = 0, count = trie->count; at < count;) {
        TrieNode node = nodes[at];
        uint16_t state = step(matcher, path[node.depth], node.byte);
        if (state == STATE_DEAD) {
            at = node.skip;
            continue;
        }
        path[node.depth + 1] = state;
        allowed[node.token] = matcher->costs[state] <= limit;
        at++;
    }
}

/* Returns whether every thread of the state needs one and the same byte next, and sets *byte to it. */
static bool forces_byte(const Matcher *matcher, MatcherState state, uint32_t *byte) {
    for (uint32_t i = 0; i < state.count; i++) {
        uint16_t thread = matcher->threads[state.first + i];
        if (thread == FRAME_BOTTOM)
            return false;
        ByteValues taken = next_bytes(matcher, &matcher->frames[thread]);
        if (taken.low != taken.high || (i > 0 && taken.low != *byte))
            return false;
        *byte = taken.low;
    }
    return state.count > 0;
}

static bool allows_space_or_end(const Matcher *matcher, MatcherState state) {
    for (uint32_t i = 0; i < state.count; i++) {
        uint16_t thread = matcher->threads[state.first + i];
        if (thread == FRAME_BOTTOM)
            return true;
        ByteValues taken = next_bytes(matcher, &matcher->frames[thread]);
        if (taken.low <= ' ' && ' ' <= taken.high)
            return true;
    }
    return false;
}

/* Removes the newest frames until `count` are left. Taking them out of the hash table in the reverse of their
 * order leaves it exactly as it was. */
static void drop_frames(Matcher *matcher, uint32_t count) {
    while (matcher->frame_count > count) {
        matcher->frame_count--;
        const StackFrame *frame = &matcher->frames[matcher->frame_count];
        uint32_t slot = frame_hash(frame->rule, frame->done, frame->parent);
        while (matcher->frame_index[slot % (2 * MAX_FRAMES)] != matcher->frame_count)
            slot++;
        matcher->frame_index[slot % (2 * MAX_FRAMES)] = 0;
    }
}

ForcedText matcher_forced_text(Matcher *matcher, char *text, size_t capacity) {
    uint32_t frame_count = matcher->frame_count;
    uint32_t thread_count = matcher->thread_count;
    MatcherState state = matcher->states[matcher->current];
    ForcedText forced = {0};
    uint32_t byte = 0;
    while (forced.length < capacity && forces_byte(matcher, state, &byte)) {
        text[forced.length++] = (char)byte;
        gather_after(matcher, state, byte);
        state = (MatcherState){matcher->thread_count, matcher->gathered};
        matcher->thread_count += matcher->gathered;
    }
    forced.may_end_word = forced.length > 0 && allows_space_or_end(matcher, state);
    drop_frames(matcher, frame_count);
    matcher->thread_count = thread_count;
    return forced;
}
