#include "runtime/recorded_tokens.h"

#include "runtime/forward/recording.h"
#include "runtime/moe/spot_check.h"

/* About how long a GPU stands still in a layer while the host wakes, reads the router's choice and launches
 * the experts. This is an estimate, and has not been measured on a card. */
#define HOST_TURN_SECONDS 20e-6

/* One lost token may be due to a slow disk. So many in a row are due to the model. */
enum { MOST_LOST_IN_A_ROW = 3 };

bool recorded_tokens_choose(const offload_model *model, const PassRequest *request) {
    const Network *network = model->network;
    if (!model->gpu || !model->gpu->fast_paths[FAST_SLOT_TABLE] || request->kind != PASS_DECODE ||
        request->rows > 1 || model->lost_recordings == MOST_LOST_IN_A_ROW ||
        recording_most_launches(network) == 0)
        return false;
    if (model->options.graphs == OFFLOAD_GRAPHS_OFF)
        return false;
    if (network->moe.layers == 0)
        return true;
    /* A preference for cached experts and a spot check both need the host within a layer. */
    if (!model->vram_cache || network->cache_preference > 0 || model->spot_check->tokens_to_wait == 0)
        return false;
    return model->options.graphs == OFFLOAD_GRAPHS_ON ||
           vram_cache_gain_of_bus(model->vram_cache) < HOST_TURN_SECONDS;
}

void recorded_tokens_learn(offload_model *model, bool lost) {
    model->lost_recordings = lost ? model->lost_recordings + 1 : 0;
    if (!lost)
        model->stats[OFFLOAD_PHASE_DECODE].graph_tokens++;
    if (model->lost_recordings == MOST_LOST_IN_A_ROW)
        report_note("GPU %u cannot decode this model's tokens as graphs; launching them layer by layer",
                    model->gpu->card.number);
}
