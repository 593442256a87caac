#include "runtime/moe/choices.h"

/* Only this many tokens at the end of a chunk are used to guess later layers' experts. More would cost router
 * products, and fewer would miss more experts. */
enum { GUESSING_TOKENS = 64 };

_Static_assert((int)MAX_GUESSES <= (int)MAX_RANKED, "a device ranks all that the cache takes");

uint32_t choices_most_ranked(const Router *router) {
    uint32_t eligible =
        router->groups > 1 ? router->experts / router->groups * router->top_groups : router->experts;
    return min_u64(router->top_k + RUNNERS_UP, eligible);
}

Choices choices_take(const Network *network, const Router *router, Scratch *scratch, uint32_t tokens,
                     uint32_t width, bool ranks_later_layers) {
    size_t early = min_u64(tokens, GUESSING_TOKENS);
    size_t rows = tokens + (ranks_later_layers ? MAX_LOOK_AHEAD * early : 0);
    size_t pairs = (size_t)tokens * router->top_k;
    Choices choices = {.early = scratch_new_operand(scratch, early, width)};
    choices.routes = scratch_host_memory(scratch, pairs * sizeof *choices.routes);
    choices.weights = scratch_host_memory(scratch, pairs * sizeof *choices.weights);
    choices.logits = scratch_buffer(scratch, tokens, router->experts);
    choices.merits = scratch_buffer(scratch, tokens, router->experts);
    choices.ranking = scratch_buffer(scratch, rows, 2 * choices_most_ranked(router));
    choices.host_ranking = scratch_host_memory(scratch, rows * choices.ranking.columns * sizeof(float));
    if (network->cache_preference > 0)
        choices.host_logits =
            scratch_host_memory(scratch, (min_u64(tokens, MAX_BATCH) + 1) * router->experts * sizeof(float));
    return choices;
}

void choices_fit_to_pass(Choices *choices, const Router *router, const Pass *pass) {
    if (pass_decodes_one_token(pass) && !router->table)
        return;
    choices->ranking.columns = 2 * router->top_k;
    choices->ranking.stride = 2 * router->top_k;
}

void choices_fetch(const Choices *choices, Pass *pass, uint32_t rows) {
    pass->device->ops->download(pass->device, choices->host_ranking, buffer_rows(choices->ranking, 0, rows));
}

float *choices_row(const Choices *choices, size_t row) {
    return choices->host_ranking + row * choices->ranking.columns;
}

bool choices_read(const Choices *choices, size_t row, uint32_t count, uint16_t *ranked) {
    const float *ids = choices_row(choices, row);
    for (uint32_t i = 0; i < count; i++) {
        if (!(ids[i] >= 0 && ids[i] < (float)choices->logits.columns))
            return false;
        ranked[i] = (uint16_t)ids[i];
    }
    return true;
}
