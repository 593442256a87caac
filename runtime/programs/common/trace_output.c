#include "runtime/programs/common/trace_output.h"

#include <inttypes.h>

#include "runtime/programs/common/console.h"

enum { SCORE_UNIT = 1000, MOST_SCORE = 1000000000 };

/* Writes one size if it serves for all layers, and otherwise one for each. */
static void write_expert_bytes(FILE *stream, const offload_model *model, uint32_t layers) {
    uint32_t count = 1;
    for (uint32_t layer = 1; layer < layers; layer++)
        if (offload_model_expert_bytes(model, layer) != offload_model_expert_bytes(model, 0))
            count = layers;
    for (uint32_t layer = 0; layer < count; layer++)
        fprintf(stream, "%s%" PRIu64, layer == 0 ? " expert_bytes=" : ",",
                offload_model_expert_bytes(model, layer));
}

void trace_output_begin(const Output *trace, const offload_model *model, const offload_model_info *info) {
    fprintf(trace->stream, "# offload-trace 2 model=%s layers=%u experts=%u top_k=%u", info->family,
            info->moe_layers, info->experts, info->top_k);
    if (info->moe_layers > 0)
        write_expert_bytes(trace->stream, model, info->moe_layers);
    else
        console_say("%s: a dense model has no routing to trace", trace->path);
    fputc('\n', trace->stream);
}

/* Writes the prefix and the ids, or nothing if there are none. */
static void write_ids(FILE *stream, const char *prefix, const uint16_t *ids, uint32_t count) {
    for (uint32_t i = 0; i < count; i++)
        fprintf(stream, "%s%u", i == 0 ? prefix : ",", ids[i]);
}

/* A score is infinite or not a number where the last chosen expert's weight has underflowed to zero. */
static uint32_t score_in_thousandths(float score) {
    double scaled = (double)score * SCORE_UNIT + 0.5;
    if (scaled > MOST_SCORE)
        return MOST_SCORE;
    return scaled > 0 ? (uint32_t)scaled : 0;
}

static void write_detail(FILE *stream, const offload_routing_detail *detail, uint32_t top_k) {
    if (detail->ranked_count > top_k)
        write_ids(stream, ";r=", detail->ranked + top_k, detail->ranked_count - top_k);
    for (uint32_t i = 0; i < detail->ranked_count; i++)
        fprintf(stream, "%s%u", i == 0 ? ";s=" : ",", score_in_thousandths(detail->scores[i]));
    write_ids(stream, ";g=", detail->guesses, detail->guess_count);
}

void trace_output_add_detailed(const Output *trace, const offload_model_info *info, offload_phase phase,
                               const uint16_t *experts, const offload_routing_detail *details) {
    fputc(phase == OFFLOAD_PHASE_PREFILL ? 'p' : 'd', trace->stream);
    for (size_t layer = 0; layer < info->moe_layers; layer++) {
        write_ids(trace->stream, "\t", experts + layer * info->top_k, info->top_k);
        if (details)
            write_detail(trace->stream, &details[layer], info->top_k);
    }
    fputc('\n', trace->stream);
}

void trace_output_add(const Output *trace, const offload_model_info *info, offload_phase phase,
                      const uint16_t *experts) {
    trace_output_add_detailed(trace, info, phase, experts, NULL);
}
