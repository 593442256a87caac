#include "runtime/layers/routing.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum {
    RUNNERS_UP = MAX_GUESSES - MAX_TOP_K, /* experts ranked beyond the chosen ones, for the cache's sake */
    GUESSING_TOKENS = 64,                 /* of a chunk: its last ones stand for all */
    LEAST_VOTES = 2,
};

_Static_assert((int)MAX_GUESSES <= (int)MAX_RANKED, "a device ranks all that the cache takes");

static void fetch_ranking(Pass *pass, const Choices *choices, uint32_t rows) {
    pass->device->ops->download(pass->device, choices->host_ranking, buffer_rows(choices->ranking, 0, rows));
}

static float *ranking_row(const Choices *choices, size_t row) {
    return choices->host_ranking + row * choices->ranking.columns;
}

static void rank_experts(const RoutingLayer *routing, Pass *pass, const Operand *input,
                         const Choices *choices, uint32_t first_row) {
    uint32_t rows = input->values.rows;
    Buffer logits = buffer_rows(choices->logits, 0, rows);
    linear_apply(&routing->scorer, pass, input, logits);
    pass->device->ops->route(pass->device, buffer_rows(choices->ranking, first_row, rows), logits,
                             buffer_rows(choices->merits, 0, rows), &routing->router);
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
    rank_experts(later, pass, &choices->early, choices, first_row);
    return STATUS_OK;
}

/* A GPU scores for the later layers now, so that all its rankings reach the host in one transfer. The CPU
 * does so later, while the disk works. */
static Status score_experts(const RoutingLayer *routing, Pass *pass, const Operand *input, Choices *choices) {
    uint32_t rows = pass->token_count;
    rank_experts(routing, pass, input, choices, 0);
    const RoutingLayer *later = pass->place == ON_GPU ? routing->next : NULL;
    for (uint32_t distance = 1; later && distance <= MAX_LOOK_AHEAD; distance++, later = later->next) {
        if (!can_guess(later, pass) ||
            !expert_cache_will_want_guesses(pass->cache, routing->index, pass->token_count, distance))
            continue;
        TRY(score_early(later, pass, choices, choices->early_rows[distance - 1] = rows));
        rows += choices->early.values.rows;
    }
    fetch_ranking(pass, choices, rows);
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

/* Gives the device the ids that it is to weigh. */
static Status look_up_experts(const RoutingLayer *routing, Pass *pass, const Choices *choices) {
    const Router *router = &routing->router;
    for (size_t row = 0; row < pass->token_count; row++) {
        uint16_t chosen[MAX_TOP_K];
        if (!router_look_up(router, pass->tokens[row], chosen))
            return FAIL(
                STATUS_DAMAGED,
                "%s: the routing table of layer %d gives the token %d an expert outside 0 to %u; fetch "
                "the model again",
                pass->model_path, routing->model_layer, pass->tokens[row], router->experts - 1);
        for (uint32_t i = 0; i < choices->ranking.columns; i++)
            ranking_row(choices, row)[i] = i < router->top_k ? (float)chosen[i] : 0;
    }
    pass->device->ops->upload(pass->device, buffer_rows(choices->ranking, 0, pass->token_count),
                              choices->host_ranking);
    return STATUS_OK;
}

/* False if the row's scores were not finite, or a failing device has left anything but ids there. */
static bool read_ranked(const Choices *choices, size_t row, uint32_t count, uint16_t *ranked) {
    const float *ids = ranking_row(choices, row);
    for (uint32_t i = 0; i < count; i++) {
        if (!(ids[i] >= 0 && ids[i] < (float)choices->logits.columns))
            return false;
        ranked[i] = (uint16_t)ids[i];
    }
    return true;
}

static Status take_choice(const RoutingLayer *routing, Pass *pass, const Choices *choices, size_t row,
                          uint16_t *ranked) {
    uint32_t top_k = routing->router.top_k, count = choices->ranking.columns / 2;
    if (!read_ranked(choices, row, count, ranked))
        return fail_not_finite(routing, pass);
    memcpy(choices->weights + row * top_k, ranking_row(choices, row) + count, top_k * sizeof(float));
    memcpy(choices->routes + row * top_k, ranked, top_k * sizeof *ranked);
    memcpy(pass->routes + (row * routing->network->moe.layers + routing->index) * top_k, ranked,
           top_k * sizeof *ranked);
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
    choices->logits = pass_buffer(pass, tokens, router->experts);
    choices->merits = pass_buffer(pass, tokens, router->experts);
    /* A chunk ranks no runners-up, but must not measure smaller than one token. */
    choices->ranking = pass_buffer(pass, rows, 2 * ranked_count(router));
    choices->host_ranking = pass_host_memory(pass, rows * choices->ranking.columns * sizeof(float));
    if (pass_is_measuring(pass))
        return STATUS_OK;

    uint32_t count = tokens == 1 && !router->table ? ranked_count(router) : router->top_k;
    choices->ranking.columns = choices->ranking.stride = 2 * count;
    if (router->table)
        TRY(look_up_experts(routing, pass, choices));
    TRY(score_experts(routing, pass, input, choices));
    uint16_t ranked[MAX_RANKED] = {0};
    for (size_t row = 0; row < tokens; row++)
        TRY(take_choice(routing, pass, choices, row, ranked));
    ExpertGuess near_misses[RUNNERS_UP];
    for (uint32_t i = router->top_k; i < count; i++)
        near_misses[i - router->top_k] = (ExpertGuess){ranked[i], choices->host_ranking[count + i]};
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
                              uint32_t first_row, Ballot ballot) {
    memset(ballot.votes, 0, router->experts * sizeof *ballot.votes);
    for (size_t token = 0; token < choices->early.values.rows; token++) {
        uint16_t ranked[MAX_TOP_K];
        if (!read_ranked(choices, first_row + token, router->top_k, ranked))
            return 0;
        for (uint32_t rank = 0; rank < router->top_k; rank++)
            ballot.votes[ranked[rank]] += pass_is_batch(pass)        ? LEAST_VOTES + router->top_k - rank
                                          : 2 * rank < router->top_k ? LEAST_VOTES
                                                                     : 1;
    }
    return count_votes(router, ballot);
}

/* values: as the device's `route` gives them, with at least one runner-up. A chosen expert's weight stands
 * for its score. */
static const float *find_margins(const Router *router, const float *values, uint32_t count, float *margins) {
    float last_chosen = values[router->top_k - 1], divide = sqrtf(values[router->top_k]) + 1e-6f;
    for (uint32_t rank = 0; rank < count; rank++)
        margins[rank] = logf((rank < router->top_k ? values[rank] / last_chosen : values[rank]) / divide);
    return margins;
}

static Status guess(const RoutingLayer *later, Pass *pass, const Choices *choices, Ballot ballot,
                    uint32_t distance) {
    double start = clock_seconds();
    uint32_t first_row = choices->early_rows[distance - 1], count = choices->ranking.columns / 2;
    if (first_row == 0)
        TRY(score_early(later, pass, choices, 0));
    if (pass_is_measuring(pass))
        return STATUS_OK;
    if (first_row == 0)
        fetch_ranking(pass, choices, choices->early.values.rows);
    float room[MAX_RANKED];
    const float *margins = NULL;
    if (pass->token_count > 1)
        count = guess_by_vote(&later->router, pass, choices, first_row, ballot);
    else if (!read_ranked(choices, first_row, count, ballot.experts))
        count = 0;
    else if (count > later->router.top_k)
        margins = find_margins(&later->router, ranking_row(choices, first_row) + count, count, room);
    expert_cache_guess(pass->cache, distance, ballot.experts, margins, count, clock_seconds() - start);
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
