#include "runtime/prefill_order.h"

/* A piece is so many quarters of a chunk, and the rest of a chunk's scratch holds the whole prompt's stream.
 * Smaller pieces make room for more rows, but multiply less efficiently. */
enum { MOST_QUARTERS = 3 };

/* Reading less than this again takes a fraction of a second, which is not worth what a cancel would lose. */
#define LEAST_BYTES_ON_DISK GIB

void prefill_order_record(offload_model *model, uint32_t rows, double reading_seconds,
                          double computing_seconds) {
    /* A short pass uses too few of the experts to tell. */
    if (2 * (uint64_t)rows < model->plan.chunk)
        return;
    double computing_a_chunk = computing_seconds / rows * model->plan.chunk;
    model->prefill_limit = reading_seconds > computing_a_chunk ? LIMITED_BY_DISK : LIMITED_BY_ARITHMETIC;
}

static bool goes_by_layers(const offload_model *model) {
    if (model->options.prefill_order != OFFLOAD_PREFILL_AUTO)
        return model->options.prefill_order == OFFLOAD_PREFILL_LAYERS;
    uint64_t experts = layout_expert_count(&model->layout);
    uint64_t on_disk = subtract(experts, (uint64_t)model->plan.slots + model->gpu_plan.slots);
    if (on_disk == 0 || model->layout.total_bytes / experts * on_disk < LEAST_BYTES_ON_DISK)
        return false;
    if (model->prefill_limit == LIMIT_NOT_MEASURED)
        return model->vram_cache != NULL;
    return model->prefill_limit == LIMITED_BY_DISK;
}

static bool fits(const offload_model *model, uint32_t position, PrefillPass pass) {
    ScratchSize size = scratch_measure_pieces(model->network, model->device, model->gpu, position, pass.rows,
                                              pass.piece_rows);
    return scratch_plan_has_room(&model->scratch_plan, size);
}

/* Returns the longest pass with pieces of this size. It ends with a whole chunk, or with the prompt. */
static PrefillPass longest_pass(const offload_model *model, uint32_t position, size_t wanted,
                                uint32_t piece_rows) {
    uint64_t chunk = model->plan.chunk;
    uint64_t least = 1;
    uint64_t most = divide_up(wanted, chunk);
    while (least < most) {
        uint64_t middle = most - (most - least) / 2;
        if (fits(model, position, (PrefillPass){min_u64(middle * chunk, wanted), piece_rows}))
            least = middle;
        else
            most = middle - 1;
    }
    return (PrefillPass){min_u64(least * chunk, wanted), piece_rows};
}

PrefillPass prefill_order_choose(const offload_model *model, uint32_t position, size_t wanted) {
    PrefillPass best = {.rows = min_u64(model->plan.chunk, wanted)};
    if (best.rows == wanted || !goes_by_layers(model))
        return best;
    for (uint32_t quarters = MOST_QUARTERS; quarters > 0 && best.rows < wanted; quarters--) {
        PrefillPass pass =
            longest_pass(model, position, wanted, divide_up((uint64_t)model->plan.chunk * quarters, 4));
        if (divide_up(wanted, pass.rows) < divide_up(wanted, best.rows))
            best = pass;
    }
    return best;
}
