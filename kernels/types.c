#include "kernels/types.h"

#include "kernels/blocks.h"
#include "kernels/table.h"

static const struct {
    TypeTraits traits;
    Encoding encoding;
} types[TYPE_COUNT] = {
    [TYPE_F32] = {{"F32", 1, 4}, ENCODING_NONE},
    [TYPE_F16] = {{"F16", 1, 2}, ENCODING_NONE},
    [TYPE_BF16] = {{"BF16", 1, 2}, ENCODING_NONE},
    [TYPE_Q8_0] = {{"Q8_0", 32, sizeof(BlockQ8_0)}, ENCODING_NARROW},
    [TYPE_Q4_0] = {{"Q4_0", 32, sizeof(BlockQ4_0)}, ENCODING_NARROW},
    [TYPE_Q5_0] = {{"Q5_0", 32, sizeof(BlockQ5_0)}, ENCODING_NARROW},
    [TYPE_Q4_K] = {{"Q4_K", 256, sizeof(BlockQ4_K)}, ENCODING_WIDE},
    [TYPE_Q5_K] = {{"Q5_K", 256, sizeof(BlockQ5_K)}, ENCODING_WIDE},
    [TYPE_Q6_K] = {{"Q6_K", 256, sizeof(BlockQ6_K)}, ENCODING_WIDE},
};

const TypeTraits *type_traits(WeightType type) {
    return &types[type].traits;
}

Encoding type_encoding(WeightType type) {
    return types[type].encoding;
}

bool type_from_name(const char *name, WeightType *type) {
    for (WeightType candidate = 0; candidate < TYPE_COUNT; candidate++) {
        if (strcmp(name, types[candidate].traits.name) == 0) {
            *type = candidate;
            return true;
        }
    }
    return false;
}

size_t type_row_bytes(WeightType type, size_t columns) {
    return columns / types[type].traits.block_values * types[type].traits.block_bytes;
}
