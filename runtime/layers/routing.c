#include "runtime/layers/routing.h"

#include <stdio.h>
#include <string.h>

enum {
    RUNNERS_UP = MAX_GUESSES - MAX_TOP_K, /* experts ranked beyond the chosen ones, for the cache's sake */
    GUESSING_TOKENS = 64,                 /* of a chunk: its last ones stand for all */
    LEAST_VOTES = 2,
};

static void fetch_scores(Pass *pass, const Choices *choices, uint32_t first_row, uint32_t rows) {
    pass->device->ops->download(pass->device,
                                choices->host_logits + (size_t)first_row * choices->logits.columns,
                                buffer_rows(choices->logits, first_row, rows));
}

/* The weights of a layer on another device are out of reach. */
static bool can_guess(const RoutingLayer *later, const Pass *pass) {
    return !later->router.table && network_place(later->network, later->model_layer) == pass->place;
}

/* Applies a later layer's router to the stream as it is now. */
static Status score_early(const RoutingLayer *later, Pass *pass, const Choices *choices, uint32_t first_row) {
    uint32_t rows = choices->early.values.rows;
    TRY(layer_run(later->from_stream, pass, buffer_rows(pass->stream, pass->token_count - rows, rows),
                  choices->early.values));
    if (pass_is_measuring(pass))
        return STATUS_OK;
    pass->device->ops->reset_operand(pass->device, &choices->early);
    linear_apply(&later->scorer, pass, &choices->early, buffer_rows(choices->logits, first_row, rows));
    return STATUS_OK;
}

/* A GPU scores for the later layers now, so that all its scores reach the host in one transfer. The CPU does
 * so later, while the disk works. */
static Status score_experts(const RoutingLayer *routing, Pass *pass, const Operand *input, Choices *choices) {
    uint32_t rows = pass->token_count;
    linear_apply(&routing->scorer, pass, input, buffer_rows(choices->logits, 0, rows));
    const RoutingLayer *later = pass->place == ON_GPU ? routing->next : NULL;
    for (uint32_t distance = 1; later && distance <= MAX_LOOK_AHEAD; distance++, later = later->next) {
        if (!can_guess(later, pass) ||
            !expert_cache_will_want_guesses(pass->cache, routing->index, pass->token_count, distance))
            continue;
        TRY(score_early(later, pass, choices, choices->early_rows[distance - 1] = rows));
        rows += choices->early.values.rows;
    }
    fetch_scores(pass, choices, 0, rows);
    return STATUS_OK;
}

static uint32_t ranked_count(const Router *router) {
    uint32_t eligible =
        router->groups > 1 ? router->experts / router->groups * router->top_groups : router->experts;
    return min_u64(router->top_k + RUNNERS_UP, eligible);
}

static Status fail_not_finite(const RoutingLayer *routing, const Pass *pass) {
    char what[48];
    snprintf(what, sizeof what, "a router score in layer %d", routing->model_layer);
    return pass_fail_not_finite(pass, what);
}

/* Ranks `count` experts, unless a table gives the top_k. */
static Status route_token(const RoutingLayer *routing, Pass *pass, const Choices *choices, size_t row,
                          uint32_t count, uint16_t *ranked) {
    const Router *router = &routing->router;
    const float *logits = choices->host_logits + row * router->experts;
    if (router->table && !router_look_up(router, pass->tokens[row], ranked))
        return FAIL(STATUS_DAMAGED,
                    "%s: the routing table of layer %d gives the token %d an expert outside 0 to %u; fetch "
                    "the model again",
                    pass->model_path, routing->model_layer, pass->tokens[row], router->experts - 1);
    if ((!router->table && !router_rank(router, logits, choices->merits, count, ranked)) ||
        !router_weigh(router, logits, ranked, choices->weights + row * router->top_k))
        return fail_not_finite(routing, pass);
    size_t bytes = router->top_k * sizeof *ranked;
    memcpy(choices->routes + row * router->top_k, ranked, bytes);
    memcpy(pass->routes + (row * routing->network->moe.layers + routing->index) * router->top_k, ranked,
           bytes);
    return STATUS_OK;
}

/* The first MoE layer needs no scores to know its experts if it has a table, so a preparation begins it. */
static bool begins_early(const RoutingLayer *routing) {
    return routing->index == 0 && routing->router.table;
}

Status routing_choose(const RoutingLayer *routing, Pass *pass, const Operand *input, Choices *choices) {
    const Router *router = &routing->router;
    size_t tokens = pass->token_count, early = min_u64(tokens, GUESSING_TOKENS);
    size_t rows = tokens + (pass->place == ON_GPU ? MAX_LOOK_AHEAD * early : 0);
    *choices =
        (Choices){.early = pass_operand(pass, pass_buffer(pass, early, routing->scorer.weights.columns))};
    choices->routes = pass_host_memory(pass, tokens * router->top_k * sizeof *choices->routes);
    choices->weights = pass_host_memory(pass, tokens * router->top_k * sizeof *choices->weights);
    choices->logits = pass_buffer(pass, rows, router->experts);
    choices->host_logits = pass_host_memory(pass, rows * router->experts * sizeof(float));
    choices->merits = pass_host_memory(pass, router->experts * sizeof(float));
    if (pass_is_measuring(pass))
        return STATUS_OK;

    uint16_t ranked[MAX_GUESSES] = {0};
    uint32_t count = tokens == 1 && !router->table ? ranked_count(router) : router->top_k;
    TRY(score_experts(routing, pass, input, choices));
    for (size_t row = 0; row < tokens; row++)
        TRY(route_token(routing, pass, choices, row, count, ranked));
    ExpertGuess near_misses[RUNNERS_UP];
    for (uint32_t i = router->top_k; i < count; i++)
        near_misses[i - router->top_k] =
            (ExpertGuess){ranked[i], router_nearness(router, choices->host_logits, choices->merits, ranked[i],
                                                     ranked[router->top_k - 1])};
    if (!begins_early(routing))
        expert_cache_begin(pass->cache, routing->index,
                           (Routing){choices->routes, tokens, near_misses, count - router->top_k});
    return STATUS_OK;
}

/* Each has an entry for every expert. */
typedef struct {
    uint32_t *votes;
    uint16_t *experts;
} Ballot;

static Ballot take_ballot(const Router *router, Pass *pass) {
    Ballot ballot;
    ballot.votes = pass_host_memory(pass, router->experts * sizeof *ballot.votes);
    ballot.experts = pass_host_memory(pass, router->experts * sizeof *ballot.experts);
    return ballot;
}

/* Lists the experts that have enough votes, those with most first. */
static uint32_t count_votes(const Router *router, Ballot ballot) {
    uint32_t count = 0;
    for (uint32_t expert = 0; expert < router->experts; expert++) {
        if (ballot.votes[expert] < LEAST_VOTES)
            continue;
        uint32_t place = count++;
        for (; place > 0 && ballot.votes[ballot.experts[place - 1]] < ballot.votes[expert]; place--)
            ballot.experts[place] = ballot.experts[place - 1];
        ballot.experts[place] = (uint16_t)expert;
    }
    return count;
}

/* A chunk wants the experts that one token ranks high or that several choose. A batch wants each token's, the
 * likeliest first. */
static uint32_t guess_by_vote(const Router *router, const Pass *pass, const Choices *choices,
                              const float *logits, Ballot ballot) {
    memset(ballot.votes, 0, router->experts * sizeof *ballot.votes);
    for (size_t token = 0; token < choices->early.values.rows; token++) {
        uint16_t ranked[MAX_TOP_K];
        if (!router_rank(router, logits + token * router->experts, choices->merits, router->top_k, ranked))
            return 0;
        for (uint32_t rank = 0; rank < router->top_k; rank++)
            ballot.votes[ranked[rank]] += pass_is_batch(pass)        ? LEAST_VOTES + router->top_k - rank
                                          : 2 * rank < router->top_k ? LEAST_VOTES
                                                                     : 1;
    }
    return count_votes(router, ballot);
}

static Status guess(const RoutingLayer *later, Pass *pass, const Choices *choices, Ballot ballot,
                    uint32_t distance) {
    double start = clock_seconds();
    uint32_t first_row = choices->early_rows[distance - 1], count = ranked_count(&later->router);
    if (first_row == 0)
        TRY(score_early(later, pass, choices, 0));
    if (pass_is_measuring(pass))
        return STATUS_OK;
    if (first_row == 0)
        fetch_scores(pass, choices, 0, choices->early.values.rows);
    const float *logits = choices->host_logits + (size_t)first_row * later->router.experts;
    if (pass->token_count > 1)
        count = guess_by_vote(&later->router, pass, choices, logits, ballot);
    else if (!router_rank(&later->router, logits, choices->merits, count, ballot.experts))
        count = 0;
    expert_cache_guess(pass->cache, distance, ballot.experts, count, clock_seconds() - start);
    return STATUS_OK;
}

/* A damaged row is left for its own layer to report. */
static void foretell(const Router *router, Pass *pass, Ballot ballot, uint32_t distance) {
    memset(ballot.votes, 0, router->experts * sizeof *ballot.votes);
    for (size_t row = 0; row < pass->token_count; row++) {
        uint16_t chosen[MAX_TOP_K];
        if (!router_look_up(router, pass->tokens[row], chosen))
            return;
        for (uint32_t rank = 0; rank < router->top_k; rank++)
            ballot.votes[chosen[rank]] += LEAST_VOTES;
    }
    expert_cache_foretell(pass->cache, distance, ballot.experts, count_votes(router, ballot));
}

/* Each layer with a table is foretold once, from as far back as the cache looks. A chunk's experts stream
 * through few slots, so there that is one layer. */
static void foretell_tables(const RoutingLayer *routing, Pass *pass, Ballot ballot) {
    uint32_t reach = pass->token_count > 1 && !pass_is_batch(pass) ? 1 : MAX_LOOK_AHEAD;
    const RoutingLayer *later = routing->next;
    for (uint32_t distance = 1; later && distance <= reach; distance++, later = later->next)
        if (later->router.table && (routing->index == 0 || distance == reach))
            foretell(&later->router, pass, ballot, distance);
}

Status routing_look_ahead(const RoutingLayer *routing, Pass *pass, const Choices *choices) {
    Ballot ballot = take_ballot(&routing->router, pass);
    bool measuring = pass_is_measuring(pass);
    if (!measuring && !begins_early(routing))
        foretell_tables(routing, pass, ballot);
    const RoutingLayer *later = routing->next;
    for (uint32_t distance = 1; later && distance <= MAX_LOOK_AHEAD; distance++, later = later->next) {
        bool unscored = !measuring && pass->place == ON_GPU && choices->early_rows[distance - 1] == 0;
        if (can_guess(later, pass) && !unscored &&
            (measuring || expert_cache_wants_guesses(pass->cache, distance)))
            TRY(guess(later, pass, choices, ballot, distance));
    }
    if (!measuring)
        pass_charge(pass, WORK_ROUTING);
    return STATUS_OK;
}

static void begin_early(void *shared, Pass *pass) {
    const RoutingLayer *routing = shared;
    const Router *router = &routing->router;
    uint16_t *routes = pass_host_memory(pass, (size_t)pass->token_count * router->top_k * sizeof *routes);
    Ballot ballot = take_ballot(router, pass);
    if (pass_is_measuring(pass))
        return;
    for (size_t row = 0; row < pass->token_count; row++)
        if (!router_look_up(router, pass->tokens[row], routes + row * router->top_k))
            return;
    expert_cache_begin(pass->cache, 0, (Routing){routes, .tokens = pass->token_count});
    foretell_tables(routing, pass, ballot);
    expert_cache_poll(pass->cache);
}

/* Whatever is no expert's id stays none. */
static void narrow_table(const void *context, const Matrix *stored, void *to) {
    const Router *router = context;
    size_t bytes = stored->columns / router->top_k * sizeof(float);
    for (size_t i = 0; i < (size_t)stored->rows * router->top_k; i++) {
        uint64_t entry = 0;
        memcpy(&entry, stored->planes[PLANE_CODES].data + i * bytes, bytes);
        ((uint16_t *)to)[i] = (uint16_t)min_u64(entry, UINT16_MAX);
    }
}

static void check_router(Builder *builder, const Router *router) {
    if (router->top_k > router->experts)
        builder_fail(builder, STATUS_DAMAGED, "it chooses %u experts out of %u", router->top_k,
                     router->experts);
    if (router->top_k > MAX_TOP_K || router->experts > MAX_EXPERTS)
        builder_fail(builder, STATUS_UNSUPPORTED, "choosing %u of %u experts is beyond the limit, %d of %d",
                     router->top_k, router->experts, MAX_TOP_K, MAX_EXPERTS);
    if (router->groups > MAX_GROUPS)
        builder_fail(builder, STATUS_UNSUPPORTED, "%u groups of experts are beyond the limit, %d",
                     router->groups, MAX_GROUPS);
    if (router->groups > 1 && (router->experts % router->groups != 0 || router->top_groups > router->groups ||
                               ranked_count(router) < router->top_k))
        builder_fail(builder, STATUS_DAMAGED, "it cannot choose %u of %u experts from %u of %u equal groups",
                     router->top_k, router->experts, router->top_groups, router->groups);
}

void routing_init(RoutingLayer *routing, Builder *builder, const MoeSpec *spec) {
    Network *network = builder->network;
    *routing = (RoutingLayer){spec->router, .from_stream = spec->from_stream, .network = network,
                              .index = network->moe.layers, .model_layer = builder->layer};
    Router *router = &routing->router;
    check_router(builder, router);
    network->moe.experts = router->experts;
    network->moe.top_k = router->top_k;
    weights_matrix(builder, spec->router_names, router->experts, spec->width, &routing->scorer.weights);
    /* No router has both kinds of bias, and DeepSeek-V4 gives the first kind the other's usual name. */
    if (spec->bias_names)
        weights_host_vector(builder, spec->bias_names, router->experts, &router->bias);
    else
        weights_bias(builder, spec->router_names, router->experts, &routing->scorer.bias);
    if (spec->scale_names)
        weights_host_vector(builder, spec->scale_names, router->experts, &router->expert_scales);
    if (spec->table_names)
        weights_keep(builder, (Resident){.stored = weights_integers(builder, spec->table_names,
                                                                    network->vocab_size, router->top_k),
                                         .host = (const void **)&router->table,
                                         .host_bytes = (size_t)network->vocab_size * router->top_k *
                                                       sizeof *router->table,
                                         .derive = narrow_table,
                                         .context = router});
    if (spec->table_names && routing->index == 0)
        builder_add_preparation(builder, (Preparation){begin_early, routing});
    if (builder->last_moe)
        ((RoutingLayer *)builder->last_moe)->next = routing;
    builder->last_moe = routing;
}
