#include "runtime/moe/look_ahead.h"

#include <math.h>
#include <string.h>

enum { LEAST_VOTES = 2 };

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
    Linear scorer = {quantised_router_or_original(&later->quantised), later->scorer.bias};
    choices_rank(choices, pass, &scorer, &later->router, &choices->early, first_row);
    return STATUS_OK;
}

Status look_ahead_score_now(const RoutingLayer *routing, Pass *pass, Choices *choices, uint32_t *rows) {
    const RoutingLayer *later = routing->next;
    for (uint32_t distance = 1; later && distance <= MAX_LOOK_AHEAD; distance++, later = later->next) {
        if (!can_guess(later, pass) ||
            !expert_cache_will_want_guesses(pass->cache, routing->index, pass->token_count, distance))
            continue;
        TRY(score_early(later, pass, choices, choices->early_rows[distance - 1] = *rows));
        *rows += choices->early.values.rows;
    }
    return STATUS_OK;
}

/* The first MoE layer needs no scores to know its experts if it has a table, so a preparation begins it. */
bool look_ahead_begins(const RoutingLayer *routing) {
    return routing->index == 0 && routing->router.table;
}

/* Each has an entry for every expert. */
typedef struct {
    uint32_t *votes;
    uint16_t *experts;
} ExpertVotes;

static ExpertVotes take_votes(const Router *router, Pass *pass) {
    ExpertVotes votes;
    votes.votes = pass_host_memory(pass, router->experts * sizeof *votes.votes);
    votes.experts = pass_host_memory(pass, router->experts * sizeof *votes.experts);
    return votes;
}

/* Lists the experts that have enough votes, those with most first. */
static uint32_t count_votes(const Router *router, ExpertVotes votes) {
    uint32_t count = 0;
    for (uint32_t expert = 0; expert < router->experts; expert++) {
        if (votes.votes[expert] < LEAST_VOTES)
            continue;
        uint32_t place = count++;
        for (; place > 0 && votes.votes[votes.experts[place - 1]] < votes.votes[expert]; place--)
            votes.experts[place] = votes.experts[place - 1];
        votes.experts[place] = (uint16_t)expert;
    }
    return count;
}

/* A chunk wants the experts that one token ranks high or that several choose. A batch wants each token's, the
 * likeliest first. */
static uint32_t guess_by_vote(const Router *router, const Pass *pass, const Choices *choices,
                              uint32_t first_row, ExpertVotes votes) {
    memset(votes.votes, 0, router->experts * sizeof *votes.votes);
    for (size_t token = 0; token < choices->early.values.rows; token++) {
        uint16_t ranked[MAX_TOP_K];
        if (!choices_read(choices, first_row + token, router->top_k, ranked))
            return 0;
        for (uint32_t rank = 0; rank < router->top_k; rank++)
            votes.votes[ranked[rank]] += pass_is_batch(pass)        ? LEAST_VOTES + router->top_k - rank
                                         : 2 * rank < router->top_k ? LEAST_VOTES
                                                                    : 1;
    }
    return count_votes(router, votes);
}

/* values: as the device's `route` gives them, with at least one runner-up. A chosen expert's weight stands
 * for its score. */
static const float *find_margins(const Router *router, const float *values, uint32_t count, float *margins) {
    float last_chosen = values[router->top_k - 1], divide = sqrtf(values[router->top_k]) + 1e-6f;
    for (uint32_t rank = 0; rank < count; rank++)
        margins[rank] = logf((rank < router->top_k ? values[rank] / last_chosen : values[rank]) / divide);
    return margins;
}

static Status guess(const RoutingLayer *later, Pass *pass, const Choices *choices, ExpertVotes votes,
                    uint32_t distance) {
    double start = clock_seconds();
    uint32_t first_row = choices->early_rows[distance - 1], count = choices->ranking.columns / 2;
    if (first_row == 0)
        TRY(score_early(later, pass, choices, 0));
    if (pass_is_measuring(pass))
        return STATUS_OK;
    if (first_row == 0)
        choices_fetch(choices, pass, choices->early.values.rows);
    TRY(pass_check_abandoned(pass));
    float room[MAX_RANKED];
    const float *margins = NULL;
    if (pass->token_count > 1)
        count = guess_by_vote(&later->router, pass, choices, first_row, votes);
    else if (!choices_read(choices, first_row, count, votes.experts))
        count = 0;
    else if (count > later->router.top_k)
        margins = find_margins(&later->router, choices_row(choices, first_row) + count, count, room);
    expert_cache_guess(pass->cache, distance, votes.experts, margins, count, clock_seconds() - start);
    return STATUS_OK;
}

/* A damaged row is left for its own layer to report. */
static void foretell(const Router *router, Pass *pass, ExpertVotes votes, uint32_t distance) {
    memset(votes.votes, 0, router->experts * sizeof *votes.votes);
    for (size_t row = 0; row < pass->token_count; row++) {
        uint16_t chosen[MAX_TOP_K];
        if (!router_look_up(router, pass->tokens[row], chosen))
            return;
        for (uint32_t rank = 0; rank < router->top_k; rank++)
            votes.votes[chosen[rank]] += LEAST_VOTES;
    }
    expert_cache_foretell(pass->cache, distance, votes.experts, count_votes(router, votes));
}

/* Each layer with a table is foretold once, from as far back as the cache looks. A chunk's experts stream
 * through few slots, so there that is one layer. */
static void foretell_tables(const RoutingLayer *routing, Pass *pass, ExpertVotes votes) {
    uint32_t reach = pass->token_count > 1 && !pass_is_batch(pass) ? 1 : MAX_LOOK_AHEAD;
    const RoutingLayer *later = routing->next;
    for (uint32_t distance = 1; later && distance <= reach; distance++, later = later->next)
        if (later->router.table && (routing->index == 0 || distance == reach))
            foretell(&later->router, pass, votes, distance);
}

Status look_ahead_run(const RoutingLayer *routing, Pass *pass, const Choices *choices) {
    ExpertVotes votes = take_votes(&routing->router, pass);
    bool measuring = pass_is_measuring(pass);
    if (!measuring && !look_ahead_begins(routing))
        foretell_tables(routing, pass, votes);
    const RoutingLayer *later = routing->next;
    for (uint32_t distance = 1; later && distance <= MAX_LOOK_AHEAD; distance++, later = later->next) {
        bool unscored = !measuring && pass->place == ON_GPU && choices->early_rows[distance - 1] == 0;
        if (can_guess(later, pass) && !unscored &&
            (measuring || expert_cache_wants_guesses(pass->cache, distance)))
            TRY(guess(later, pass, choices, votes, distance));
    }
    if (!measuring)
        pass_add_time(pass, WORK_ROUTING);
    return STATUS_OK;
}

static void begin_early(void *shared, Pass *pass) {
    const RoutingLayer *routing = shared;
    const Router *router = &routing->router;
    uint16_t *routes = pass_host_memory(pass, (size_t)pass->token_count * router->top_k * sizeof *routes);
    ExpertVotes votes = take_votes(router, pass);
    if (pass_is_measuring(pass))
        return;
    for (size_t row = 0; row < pass->token_count; row++)
        if (!router_look_up(router, pass->tokens[row], routes + row * router->top_k))
            return;
    expert_cache_begin(pass->cache, 0, (Routing){routes, .tokens = pass->token_count});
    foretell_tables(routing, pass, votes);
    expert_cache_poll(pass->cache);
}

/* No MoE layer comes before the first to guess about it, so a step of its own does. */
typedef struct {
    Layer layer;
    const RoutingLayer *first;
} FirstGuess;

static Status guess_first(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    (void)in, (void)out;
    const RoutingLayer *first = ((const FirstGuess *)layer)->first;
    if (!pass_is_measuring(pass))
        expert_cache_begin_pass(pass->cache, pass->token_count);
    /* A GPU would stand still for the transfer. */
    if (pass->place == ON_GPU)
        return STATUS_OK;
    Choices choices = choices_take(&first->router, first->scorer.weights.columns, pass);
    ExpertVotes votes = take_votes(&first->router, pass);
    if (pass_is_measuring(pass))
        return guess(first, pass, &choices, votes, 1);
    if (!expert_cache_wants_guesses(pass->cache, 1))
        return STATUS_OK;
    pass_add_time(pass, WORK_DENSE);
    TRY(guess(first, pass, &choices, votes, 1));
    expert_cache_poll(pass->cache);
    pass_add_time(pass, WORK_ROUTING);
    return STATUS_OK;
}

static void add_first_guess(const RoutingLayer *first, NetworkBuilder *builder) {
    FirstGuess *step = builder_allocate(builder, sizeof *step);
    if (!step)
        return;
    *step = (FirstGuess){{.forward = guess_first}, first};
    builder_add_step_before_last(builder, &step->layer);
}

void look_ahead_init(RoutingLayer *routing, NetworkBuilder *builder, bool has_table) {
    routing->quantised.original = &routing->scorer.weights;
    if (!has_table)
        quantised_routers_add(&builder->network->quantised_routers, &routing->quantised);
    if (routing->index == 0 && has_table)
        builder_add_preparation(builder, (Preparation){begin_early, routing});
    else if (routing->index == 0)
        add_first_guess(routing, builder);
}
