#include "runtime/moe/look_ahead.h"

#include <math.h>
#include <string.h>

#include "cache/guesses.h"
#include "runtime/moe/executors.h"

/* An expert with fewer votes than this is not worth reading on a guess. */
enum { LEAST_VOTES = 2 };

/* A layer with a routing table needs no guess, and the router of a layer on another device cannot be applied
 * here. */
static bool can_guess(const RoutingLayer *later, Place place) {
    return !later->router.table && network_place(later->network, later->model_layer) == place;
}

static bool should_guess(const RoutingLayer *later, const Pass *pass, uint32_t distance) {
    return pass->rows_after == 0 && can_guess(later, pass->scratch.place) &&
           expert_cache_wants_guesses(pass->resources.cache, later->index, distance);
}

/* Applies a later layer's router to the stream as it is now. */
static Status rank_early(const RoutingLayer *later, Pass *pass, const Choices *choices, uint32_t first_row) {
    uint32_t rows = choices->early.values.rows;
    TRY(layer_run(later->from_stream, pass, buffer_rows(pass->stream.here, pass->request.rows - rows, rows),
                  choices->early.values));
    pass->device->ops->reset_operand(pass->device, &choices->early);
    Linear scorer = {quantised_router_or_original(&later->first_run->quantised), later->scorer.bias};
    routing_rank_rows(later, pass, &scorer, &choices->early, choices, first_row);
    return STATUS_OK;
}

static void measure_ranking(const RoutingLayer *later, Scratch *scratch, const Choices *choices) {
    uint32_t width = later->network->stream_width;
    Buffer stream = {.rows = choices->early.values.rows, .columns = width, .stride = width};
    layer_measure(later->from_stream, scratch, stream);
}

Status look_ahead_rank_now(const RoutingLayer *routing, Pass *pass, Choices *choices, uint32_t *rows) {
    const RoutingLayer *later = routing->next;
    for (uint32_t distance = 1; later && distance <= MAX_LOOK_AHEAD; distance++, later = later->next) {
        if (!should_guess(later, pass, distance))
            continue;
        choices->early_rows[distance - 1] = *rows;
        TRY(rank_early(later, pass, choices, *rows));
        *rows += choices->early.values.rows;
    }
    return STATUS_OK;
}

bool look_ahead_fetched_early(const RoutingLayer *routing, const Pass *pass) {
    return routing->index == 0 && routing->router.table && pass->request.piece_rows == 0 &&
           !pass->request.recorded;
}

/* When a pass has several tokens, each votes for the experts that it is guessed to choose. Both arrays have
 * an entry for every expert. */
typedef struct {
    uint32_t *counts;
    uint16_t *experts;
} ExpertVotes;

static ExpertVotes take_votes(const Router *router, Scratch *scratch) {
    ExpertVotes votes;
    votes.counts = scratch_host_memory(scratch, router->experts * sizeof *votes.counts);
    votes.experts = scratch_host_memory(scratch, router->experts * sizeof *votes.experts);
    return votes;
}

/* Lists the experts that have enough votes, those with most first. */
static uint32_t count_votes(const Router *router, ExpertVotes votes) {
    uint32_t count = 0;
    for (uint32_t expert = 0; expert < router->experts; expert++) {
        if (votes.counts[expert] < LEAST_VOTES)
            continue;
        uint32_t place = count;
        count++;
        for (; place > 0 && votes.counts[votes.experts[place - 1]] < votes.counts[expert]; place--)
            votes.experts[place] = votes.experts[place - 1];
        votes.experts[place] = (uint16_t)expert;
    }
    return count;
}

/* A prompt wants the experts that one token ranks high or that several choose. Decoded tokens want all of
 * theirs, the likeliest first. */
static uint32_t votes_for_rank(const Router *router, PassKind kind, uint32_t rank) {
    if (kind != PASS_PREFILL)
        return LEAST_VOTES + router->top_k - rank;
    return 2 * rank < router->top_k ? LEAST_VOTES : 1;
}

static uint32_t guess_by_vote(const Router *router, const Pass *pass, const Choices *choices,
                              uint32_t first_row, ExpertVotes votes) {
    memset(votes.counts, 0, router->experts * sizeof *votes.counts);
    for (size_t token = 0; token < choices->early.values.rows; token++) {
        uint16_t ranked[MAX_TOP_K];
        if (!choices_read(choices, first_row + token, router->top_k, ranked))
            return 0;
        for (uint32_t rank = 0; rank < router->top_k; rank++)
            votes.counts[ranked[rank]] += votes_for_rank(router, pass->request.kind, rank);
    }
    return count_votes(router, votes);
}

/* Computes how far each ranked expert's score lies above or below the boundary between chosen and unchosen
 * experts, as a log ratio. `values` come from the device's `route`, with at least one runner-up: a chosen
 * expert has its weight, and a runner-up its score over the last chosen one's. */
static const float *find_margins(const Router *router, const float *values, uint32_t count, float *margins) {
    float last_chosen = values[router->top_k - 1];
    float boundary = sqrtf(values[router->top_k]) + 1e-6f;
    for (uint32_t rank = 0; rank < count; rank++)
        margins[rank] = logf((rank < router->top_k ? values[rank] / last_chosen : values[rank]) / boundary);
    return margins;
}

/* Reports the best top-k guesses about a layer to the caller, if it has asked for them. A later guess about
 * the same layer is better informed, and replaces an earlier one. */
static void record_guesses(const RoutingLayer *later, const Pass *pass, const uint16_t *experts,
                           uint32_t count) {
    if (!pass->request.routing_details)
        return;
    offload_routing_detail *detail = &pass->request.routing_details[later->index];
    detail->guess_count = min_u64(count, later->router.top_k);
    memcpy(detail->guesses, experts, detail->guess_count * sizeof *experts);
}

/* Tells the cache which experts the layer `distance` ahead is likely to choose. */
static Status guess(const RoutingLayer *later, Pass *pass, const Choices *choices, ExpertVotes votes,
                    uint32_t distance) {
    double start = clock_seconds();
    uint32_t first_row = choices->early_rows[distance - 1];
    uint32_t count = choices->ranking.columns / 2;
    if (first_row == 0) {
        TRY(rank_early(later, pass, choices, 0));
        choices_fetch(choices, pass, choices->early.values.rows);
    }
    TRY(pass_check_abandoned(pass));
    float room[MAX_RANKED];
    const float *margins = NULL;
    if (!pass_decodes_one_token(pass))
        count = guess_by_vote(&later->router, pass, choices, first_row, votes);
    else if (!choices_read(choices, first_row, count, votes.experts))
        count = 0;
    else if (count > later->router.top_k)
        margins = find_margins(&later->router, choices_row(choices, first_row) + count, count, room);
    record_guesses(later, pass, votes.experts, count);
    expert_cache_guess(pass->resources.cache, distance, votes.experts, margins, count,
                       clock_seconds() - start);
    return STATUS_OK;
}

/* Tells the cache which experts a later layer's routing table gives the pass's tokens. A damaged row is left
 * for its own layer to report. */
static void foretell(const RoutingLayer *later, Pass *pass, ExpertVotes votes, uint32_t distance) {
    const Router *router = &later->router;
    memset(votes.counts, 0, router->experts * sizeof *votes.counts);
    for (size_t row = 0; row < pass->request.rows; row++) {
        uint16_t chosen[MAX_TOP_K];
        if (!router_look_up(router, pass->request.tokens[row], chosen))
            return;
        for (uint32_t rank = 0; rank < router->top_k; rank++)
            votes.counts[chosen[rank]] += LEAST_VOTES;
    }
    uint32_t count = count_votes(router, votes);
    record_guesses(later, pass, votes.experts, count);
    expert_cache_foretell(pass->resources.cache, distance, votes.experts, count);
}

/* Announces each table-routed layer once, as early as the cache looks ahead. In prefill that is only one
 * layer ahead, since a chunk's experts stream through few slots. */
static void foretell_tables(const RoutingLayer *routing, Pass *pass, ExpertVotes votes) {
    uint32_t reach = pass->request.kind == PASS_PREFILL ? 1 : MAX_LOOK_AHEAD;
    const RoutingLayer *later = routing->next;
    for (uint32_t distance = 1; later && distance <= reach; distance++, later = later->next)
        if (later->router.table && (routing->index == 0 || distance == reach))
            foretell(later, pass, votes, distance);
}

Status look_ahead_predict(const RoutingLayer *routing, Pass *pass, const Choices *choices) {
    ExpertVotes votes = take_votes(&routing->router, &pass->scratch);
    if (!look_ahead_fetched_early(routing, pass) && pass->rows_after == 0)
        foretell_tables(routing, pass, votes);
    bool ranked_already = expert_executor(pass->scratch.place)->fetches_once;
    const RoutingLayer *later = routing->next;
    for (uint32_t distance = 1; later && distance <= MAX_LOOK_AHEAD; distance++, later = later->next) {
        bool has_ranking = choices->early_rows[distance - 1] > 0;
        if (should_guess(later, pass, distance) && (has_ranking || !ranked_already))
            TRY(guess(later, pass, choices, votes, distance));
    }
    return STATUS_OK;
}

void look_ahead_measure(const RoutingLayer *routing, Scratch *scratch, const Choices *choices) {
    take_votes(&routing->router, scratch);
    const RoutingLayer *later = routing->next;
    for (uint32_t distance = 1; later && distance <= MAX_LOOK_AHEAD; distance++, later = later->next)
        if (can_guess(later, scratch->place))
            measure_ranking(later, scratch, choices);
}

/* A first MoE layer that routes by a table has its reads started with the pass. */
typedef struct {
    Preparation preparation;
    const RoutingLayer *first;
} EarlyFetch;

static uint16_t *take_routes(const Router *router, Scratch *scratch, uint32_t rows) {
    return scratch_host_memory(scratch, (size_t)rows * router->top_k * sizeof(uint16_t));
}

static void measure_early_fetch(const Preparation *preparation, Scratch *scratch, uint32_t rows) {
    const Router *router = &((const EarlyFetch *)preparation)->first->router;
    take_routes(router, scratch, rows);
    take_votes(router, scratch);
}

static void fetch_early(const Preparation *preparation, Pass *pass) {
    const RoutingLayer *first = ((const EarlyFetch *)preparation)->first;
    if (!look_ahead_fetched_early(first, pass))
        return;
    const Router *router = &first->router;
    uint16_t *routes = take_routes(router, &pass->scratch, pass->request.rows);
    ExpertVotes votes = take_votes(router, &pass->scratch);
    for (size_t row = 0; row < pass->request.rows; row++)
        if (!router_look_up(router, pass->request.tokens[row], routes + row * router->top_k))
            return;
    expert_cache_begin_layer(pass->resources.cache, 0,
                             (Routing){.routes = routes, .tokens = pass->request.rows});
    foretell_tables(first, pass, votes);
    expert_cache_start_reads(pass->resources.cache);
}

static void add_early_fetch(const RoutingLayer *first, NetworkBuilder *builder) {
    EarlyFetch *fetch = builder_allocate(builder, sizeof *fetch);
    if (!fetch)
        return;
    *fetch = (EarlyFetch){{.begin = fetch_early, .measure = measure_early_fetch}, first};
    builder_add_preparation(builder, &fetch->preparation);
}

/* No MoE layer comes before the first to guess about it, so a step of its own does. It is left out where
 * fetching its ranking would stall the device. */
typedef struct {
    Layer layer;
    const RoutingLayer *first;
} FirstGuess;

static void measure_first_guess(const Layer *layer, Scratch *scratch, Buffer in) {
    const RoutingLayer *first = ((const FirstGuess *)layer)->first;
    if (expert_executor(scratch->place)->fetches_once)
        return;
    Choices choices =
        choices_take(first->network, &first->router, scratch, in.rows, first->scorer.weights.columns, false);
    take_votes(&first->router, scratch);
    measure_ranking(first, scratch, &choices);
}

static Status guess_first(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    (void)out;
    const RoutingLayer *first = ((const FirstGuess *)layer)->first;
    if (expert_executor(pass->scratch.place)->fetches_once || !should_guess(first, pass, 1))
        return STATUS_OK;
    Choices choices = choices_take(first->network, &first->router, &pass->scratch, in.rows,
                                   first->scorer.weights.columns, false);
    choices_fit_to_pass(&choices, &first->router, pass);
    pass_add_time(pass, WORK_DENSE);
    TRY(guess(first, pass, &choices, take_votes(&first->router, &pass->scratch), 1));
    expert_cache_start_reads(pass->resources.cache);
    pass_add_time(pass, WORK_ROUTING);
    return STATUS_OK;
}

static void add_first_guess(const RoutingLayer *first, NetworkBuilder *builder) {
    FirstGuess *step = builder_allocate(builder, sizeof *step);
    if (!step)
        return;
    *step = (FirstGuess){{.forward = guess_first, .measure = measure_first_guess}, first};
    builder_add_step_before_last(builder, &step->layer);
}

void look_ahead_init(RoutingLayer *routing, NetworkBuilder *builder, bool has_table) {
    routing->quantised.original = &routing->scorer.weights;
    if (!has_table && routing->first_run == routing)
        quantised_routers_add(&builder->network->quantised_routers, &routing->quantised);
    if (routing->index == 0 && has_table)
        add_early_fetch(routing, builder);
    else if (routing->index == 0)
        add_first_guess(routing, builder);
}
