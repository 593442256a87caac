#include "runtime/moe/choices.h"

enum { GUESSING_TOKENS = 64 }; /* of a chunk: its last ones stand for all */

_Static_assert((int)MAX_GUESSES <= (int)MAX_RANKED, "a device ranks all that the cache takes");

uint32_t choices_most_ranked(const Router *router) {
    uint32_t eligible =
        router->groups > 1 ? router->experts / router->groups * router->top_groups : router->experts;
    return min_u64(router->top_k + RUNNERS_UP, eligible);
}

Choices choices_take(const Router *router, uint32_t width, Pass *pass) {
    size_t tokens = pass->token_count, early = min_u64(tokens, GUESSING_TOKENS);
    size_t rows = tokens + (pass->place == ON_GPU ? MAX_LOOK_AHEAD * early : 0);
    Choices choices = {.early = pass_operand(pass, pass_buffer(pass, early, width))};
    choices.routes = pass_host_memory(pass, tokens * router->top_k * sizeof *choices.routes);
    choices.weights = pass_host_memory(pass, tokens * router->top_k * sizeof *choices.weights);
    choices.logits = pass_buffer(pass, tokens, router->experts);
    choices.merits = pass_buffer(pass, tokens, router->experts);
    /* A chunk ranks no runners-up, but must not measure smaller than one token. */
    choices.ranking = pass_buffer(pass, rows, 2 * choices_most_ranked(router));
    choices.host_ranking = pass_host_memory(pass, rows * choices.ranking.columns * sizeof(float));
    if (tokens > 1 || router->table)
        choices.ranking.columns = choices.ranking.stride = 2 * router->top_k;
    return choices;
}

void choices_rank(const Choices *choices, Pass *pass, const Linear *scorer, const Router *router,
                  const Operand *input, uint32_t first_row) {
    uint32_t rows = input->values.rows;
    Buffer logits = buffer_rows(choices->logits, 0, rows);
    linear_apply(scorer, pass, input, logits);
    pass->device->ops->route(pass->device, buffer_rows(choices->ranking, first_row, rows), logits,
                             buffer_rows(choices->merits, 0, rows), router);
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
