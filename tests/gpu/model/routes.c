/* Stands in for the routers, whose kernels do not run: their rankings come from a trace. */
#include <stdlib.h>
#include <string.h>

#include "formats/trace.h"
#include "io/base/basics.h"
#include "tests/gpu/model/machine.h"

/* Those of Qwen3-30B-A3B. */
enum { LAYERS = 48, EXPERTS = 128, TOP_K = 8 };
enum { MOST_TOKENS = 16384, MOST_EXPECTED = 16 };
/* A router that is applied early finds this share of its experts, as in bench/scripts/replay_model.py. */
enum { RECALL_PERCENT = 80 };

typedef struct {
    Buffer ranking;
    uint32_t layer;
} ExpectedRanking;

static uint16_t trace[MOST_TOKENS][LAYERS][TOP_K];
static uint32_t trace_tokens, pass_end;
static const Router *routers[LAYERS];
static ExpectedRanking expected[MOST_EXPECTED];
static uint32_t expected_count;
static uint64_t random_state = 1;

static Status read_tokens(TraceReader *reader, const char *path) {
    const TraceHeader *header = trace_header(reader);
    if (header->layers != LAYERS || header->experts != EXPERTS || header->top_k != TOP_K)
        return FAIL(STATUS_INVALID,
                    "%s has %u layers that choose %u of %u experts; Qwen3-30B has %d, %d and %d", path,
                    header->layers, header->top_k, header->experts, LAYERS, TOP_K, EXPERTS);
    for (; trace_tokens < MOST_TOKENS; trace_tokens++) {
        TraceToken token;
        TRY(trace_next(reader, &token));
        if (!token.routes)
            break;
        memcpy(trace[trace_tokens], token.routes, sizeof trace[0]);
    }
    return trace_tokens > 0 ? STATUS_OK : FAIL(STATUS_INVALID, "%s holds no token", path);
}

Status routes_load(const char *path) {
    TraceReader *reader;
    TRY(trace_open(path, &reader));
    Status status = read_tokens(reader, path);
    trace_close(reader);
    return status;
}

void routes_begin_pass(uint32_t rows) {
    pass_end += rows;
}

/* The first pass meets the routers in the order of their layers. */
static uint32_t layer_of(const Router *router) {
    uint32_t layer = 0;
    while (routers[layer] && routers[layer] != router)
        layer++;
    routers[layer] = router;
    return layer;
}

void routes_expect(Buffer ranking, const Router *router) {
    if (expected_count == MOST_EXPECTED)
        abort();
    expected[expected_count++] = (ExpectedRanking){ranking, layer_of(router)};
}

/* The runners-up, and the wrong experts of a guess, are random. */
static void write_ranking(float *row, uint32_t count, const uint16_t *chosen, bool is_guess) {
    bool taken[EXPERTS] = {0};
    for (uint32_t rank = 0; rank < TOP_K; rank++)
        taken[chosen[rank]] = true;
    for (uint32_t rank = 0; rank < count; rank++) {
        bool right = rank < TOP_K && (!is_guess || random_below(&random_state, 100) < RECALL_PERCENT);
        uint32_t expert = chosen[rank % TOP_K];
        while (!right && taken[expert])
            expert = random_below(&random_state, EXPERTS);
        taken[expert] = true;
        row[rank] = (float)expert;
        row[count + rank] = rank < TOP_K ? 1.0f / TOP_K : (float)TOP_K / (float)(rank + 1);
    }
}

/* A layer ranks its own experts first. Any further rankings are guesses, for the last rows of the pass. In a
 * pass that goes in pieces, every piece routes as the last one does. */
void routes_deliver(float *to, Buffer from) {
    for (uint32_t i = 0; i < expected_count; i++) {
        Buffer ranking = expected[i].ranking;
        float *rows = to + ((const float *)ranking.memory - (const float *)from.memory);
        for (size_t row = 0; row < ranking.rows; row++)
            write_ranking(rows + row * ranking.columns, ranking.columns / 2,
                          trace[(pass_end - ranking.rows + row) % trace_tokens][expected[i].layer], i > 0);
    }
    expected_count = 0;
}
