#include "runtime/moe/routing.h"

#include <stdio.h>
#include <string.h>

#include "runtime/moe/look_ahead.h"
#include "runtime/moe/preferred_routing.h"

static Status fail_not_finite(const RoutingLayer *routing, Pass *pass) {
    char what[48];
    snprintf(what, sizeof what, "a router score in layer %d", routing->model_layer);
    return pass_fail_not_finite(pass, what);
}

/* For a layer with a routing table: uploads each token's experts, so that the device only computes their
 * weights. */
static Status look_up_experts(const RoutingLayer *routing, Pass *pass, const Choices *choices) {
    const Router *router = &routing->router;
    for (size_t row = 0; row < pass->request.rows; row++) {
        uint16_t chosen[MAX_TOP_K];
        if (!router_look_up(router, pass->request.tokens[row], chosen))
            return FAIL(
                STATUS_DAMAGED,
                "%s: the routing table of layer %d gives the token %d an expert outside 0 to %u; fetch "
                "the model again",
                pass->resources.model_path, routing->model_layer, pass->request.tokens[row],
                router->experts - 1);
        for (uint32_t i = 0; i < choices->ranking.columns; i++)
            choices_row(choices, row)[i] = i < router->top_k ? (float)chosen[i] : 0;
    }
    pass->device->ops->upload(pass->device, buffer_rows(choices->ranking, 0, pass->request.rows),
                              choices->host_ranking);
    return STATUS_OK;
}

static Status take_choice(const RoutingLayer *routing, Pass *pass, const Choices *choices, size_t row,
                          uint16_t *ranked) {
    uint32_t top_k = routing->router.top_k;
    uint32_t count = choices->ranking.columns / 2;
    if (!choices_read(choices, row, count, ranked))
        return fail_not_finite(routing, pass);
    memcpy(choices->weights + row * top_k, choices_row(choices, row) + count, top_k * sizeof(float));
    memcpy(choices->routes + row * top_k, ranked, top_k * sizeof *ranked);
    if (pass->request.kind != PASS_DRAFT)
        memcpy(pass->routes + (row * routing->network->moe.layers + routing->index) * top_k, ranked,
               top_k * sizeof *ranked);
    return STATUS_OK;
}

void routing_rank_rows(const RoutingLayer *routing, Pass *pass, const Linear *scorer, const Operand *input,
                       const Choices *choices, uint32_t first_row) {
    uint32_t rows = input->values.rows;
    Buffer logits = buffer_rows(choices->logits, 0, rows);
    linear_apply(scorer, pass, input, logits);
    if (preferred_routing_applies(routing, pass))
        preferred_routing_rank(routing, pass, choices, first_row, rows);
    else
        pass->device->ops->route(pass->device, buffer_rows(choices->ranking, first_row, rows), logits,
                                 buffer_rows(choices->merits, 0, rows), &routing->router);
}

Status routing_rank(const RoutingLayer *routing, Pass *pass, const Operand *input, const Choices *choices) {
    if (routing->router.table)
        TRY(look_up_experts(routing, pass, choices));
    routing_rank_rows(routing, pass, &routing->scorer, input, choices, 0);
    return STATUS_OK;
}

_Static_assert((int)MAX_RANKED <= (int)OFFLOAD_MAX_RANKED, "a routing detail has room for a whole ranking");

/* Reports a lone token's ranking to the caller. The device gives a chosen expert's weight, and a runner-up's
 * score over the last chosen one's, so the weights are divided to match. */
static void record_scores(const RoutingLayer *routing, const Choices *choices, const uint16_t *ranked,
                          offload_routing_detail *detail) {
    uint32_t top_k = routing->router.top_k;
    uint32_t count = choices->ranking.columns / 2;
    const float *values = choices->host_ranking + count;
    detail->ranked_count = count;
    for (uint32_t rank = 0; rank < count; rank++) {
        detail->ranked[rank] = ranked[rank];
        detail->scores[rank] = rank < top_k ? values[rank] / values[top_k - 1] : values[rank];
    }
}

Status routing_read(const RoutingLayer *routing, Pass *pass, Choices *choices) {
    TRY(pass_check_abandoned(pass));
    uint16_t ranked[MAX_RANKED] = {0};
    for (size_t row = 0; row < pass->request.rows; row++)
        TRY(take_choice(routing, pass, choices, row, ranked));
    /* Only a pass of one token ranks any runners-up. */
    uint32_t count = choices->ranking.columns / 2;
    for (uint32_t i = routing->router.top_k; i < count; i++)
        choices->near_misses[choices->near_miss_count++] =
            (ExpertGuess){ranked[i], choices->host_ranking[count + i]};
    if (pass->request.routing_details && !routing->router.table)
        record_scores(routing, choices, ranked, &pass->request.routing_details[routing->index]);
    return STATUS_OK;
}

/* Converts a table of 32-bit or 64-bit ids to 16 bits. An id that is too large saturates, so it stays
 * invalid. */
static void narrow_table(const void *context, const Matrix *stored, void *to) {
    const Router *router = context;
    size_t bytes = stored->columns / router->top_k * sizeof(float);
    for (size_t i = 0; i < (size_t)stored->rows * router->top_k; i++) {
        uint64_t entry = 0;
        memcpy(&entry, stored->planes[PLANE_CODES].data + i * bytes, bytes);
        ((uint16_t *)to)[i] = (uint16_t)min_u64(entry, UINT16_MAX);
    }
}

static void check_router(NetworkBuilder *builder, const Router *router) {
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
                               choices_most_ranked(router) < router->top_k))
        builder_fail(builder, STATUS_DAMAGED, "it cannot choose %u of %u experts from %u of %u equal groups",
                     router->top_k, router->experts, router->top_groups, router->groups);
}

void routing_init(RoutingLayer *routing, NetworkBuilder *builder, const MoeSpec *spec,
                  const RoutingLayer *first_run) {
    Network *network = builder->network;
    *routing = (RoutingLayer){.router = spec->router,
                              .from_stream = spec->from_stream,
                              .first_run = first_run,
                              .network = network,
                              .index = network->moe.layers,
                              .model_layer = builder->layer};
    Router *router = &routing->router;
    check_router(builder, router);
    network->moe.experts = router->experts;
    network->moe.top_k = router->top_k;
    weights_matrix(builder, spec->router_names, router->experts, spec->width, &routing->scorer.weights);
    /* No router has both kinds of bias, and DeepSeek-V4 gives the first kind the other's usual name. */
    if (spec->bias_names)
        weights_host_vector(builder, spec->bias_names, router->experts, &router->bias);
    else if (!spec->table_names)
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
    RoutingCase shape = {.router = spec->router,
                         .ranked = spec->table_names ? router->top_k : choices_most_ranked(router),
                         .has_bias = spec->bias_names != NULL,
                         .has_scales = spec->scale_names != NULL,
                         .has_table = spec->table_names != NULL};
    builder_use_kernel(builder, (KernelCheck){.kind = CHECK_ROUTING, .routing = shape});
    look_ahead_init(routing, builder, spec->table_names);
    if (builder->last_moe)
        ((RoutingLayer *)builder->last_moe)->next = routing;
    builder->last_moe = routing;
}
