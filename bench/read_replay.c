#include "bench/read_replay.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/programs/common/console.h"

static size_t token_routes(const ReadReplay *replay) {
    return (size_t)replay->info.moe_layers * replay->info.top_k;
}

int read_replay_open(const EngineFlags *engine, ReadReplay *replay) {
    *replay = (ReadReplay){.info.size = sizeof replay->info};
    if (console_check(offload_model_open(engine->model, &engine->options, &replay->model)) ||
        console_check(offload_model_get_info(replay->model, &replay->info)))
        return EXIT_FAILED;
    /* The extra entry keeps the size above 0 for a dense model. */
    replay->chunk = calloc(replay->info.chunk * token_routes(replay) + 1, sizeof *replay->chunk);
    return replay->chunk ? EXIT_DONE : CONSOLE_FAIL("out of memory");
}

static int read_chunk(ReadReplay *replay) {
    uint32_t tokens = replay->chunk_tokens;
    replay->chunk_tokens = 0;
    if (tokens == 0)
        return EXIT_DONE;
    return console_check(
        offload_model_replay_reads(replay->model, OFFLOAD_PHASE_PREFILL, replay->chunk, tokens));
}

int read_replay_add(ReadReplay *replay, offload_phase phase, const uint16_t *routes) {
    if (phase == OFFLOAD_PHASE_DECODE)
        return read_chunk(replay) ||
               console_check(offload_model_replay_reads(replay->model, phase, routes, 1));
    memcpy(replay->chunk + replay->chunk_tokens * token_routes(replay), routes,
           token_routes(replay) * sizeof *routes);
    replay->chunk_tokens++;
    return replay->chunk_tokens == replay->info.chunk ? read_chunk(replay) : EXIT_DONE;
}

int read_replay_finish(ReadReplay *replay, offload_stats stats[2]) {
    int status = read_chunk(replay);
    for (offload_phase phase = OFFLOAD_PHASE_PREFILL; phase <= OFFLOAD_PHASE_DECODE; phase++) {
        stats[phase].size = sizeof *stats;
        offload_model_get_stats(replay->model, phase, &stats[phase]);
    }
    return status;
}

void read_replay_close(ReadReplay *replay) {
    offload_model_close(replay->model);
    free(replay->chunk);
}
