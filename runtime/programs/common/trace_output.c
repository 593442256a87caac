#include "runtime/programs/common/trace_output.h"

#include "runtime/programs/common/console.h"

void trace_output_begin(const Output *trace, const offload_model_info *info) {
    fprintf(trace->stream, "# offload-trace 1 model=%s layers=%u experts=%u top_k=%u\n", info->family,
            info->moe_layers, info->experts, info->top_k);
    if (info->moe_layers == 0)
        console_say("%s: a dense model has no routing to trace", trace->path);
}

void trace_output_add(const Output *trace, const offload_model_info *info, offload_phase phase,
                      const uint16_t *experts) {
    fputc(phase == OFFLOAD_PHASE_PREFILL ? 'p' : 'd', trace->stream);
    for (uint32_t i = 0; i < info->moe_layers * info->top_k; i++)
        fprintf(trace->stream, "%c%u", i % info->top_k ? ',' : '\t', experts[i]);
    fputc('\n', trace->stream);
}
