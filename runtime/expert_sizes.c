/* Tells a caller how large a model's experts are, which a routing trace records. */
#include "runtime/model.h"

uint64_t offload_model_expert_bytes(const offload_model *model, uint32_t moe_layer) {
    CacheShape shape = model->network->moe;
    if (moe_layer >= shape.layers)
        return 0;
    /* The layout lets a layer's experts differ in size, so this is their mean. */
    uint64_t total = 0;
    for (uint32_t expert = 0; expert < shape.experts; expert++)
        total += layout_expert_bytes(&model->layout, moe_layer * shape.experts + expert);
    return total / shape.experts;
}
