/* Explains why a tensor is missing. Either the file has lost it, or it holds the same weights in a layout
 * that is not known here. Only in the first case would fetching the file again help. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/builder/builder.h"

enum { MAX_LISTED = 8, NAME_BYTES = 256 };

/* Writes how the names of all layers' tensors begin, up to the layer's number. */
static void write_layer_prefix(const NetworkBuilder *builder, char prefix[NAME_BYTES]) {
    if (builder_reads_gguf(builder))
        snprintf(prefix, NAME_BYTES, "blk.");
    else
        snprintf(prefix, NAME_BYTES, "%slayers.", builder->prefix);
}

/* Returns whether one of the marked layers has a tensor whose name ends so. */
static bool occurs_in_layers(const NetworkBuilder *builder, const bool *layers, const char *prefix,
                             const char *ending) {
    for (uint32_t layer = 0; layer < MAX_LAYERS; layer++) {
        if (!layers[layer])
            continue;
        char name[2 * NAME_BYTES];
        snprintf(name, sizeof name, "%s%u%s", prefix, layer, ending);
        if (source_tensor(builder->source, name))
            return true;
    }
    return false;
}

/* Returns whether a tensor that has not been read might stand in for the missing one. It must lie in the same
 * layer, or like it in none. And it cannot if it also occurs in a layer that has the missing tensor. */
static bool might_stand_in(const NetworkBuilder *builder, const bool *whole_layers, const char *name) {
    char prefix[NAME_BYTES];
    write_layer_prefix(builder, prefix);
    if (strncmp(name, prefix, strlen(prefix)) != 0)
        return builder->layer == NO_LAYER;
    char *ending;
    long layer = strtol(name + strlen(prefix), &ending, 10);
    return layer == builder->layer && !occurs_in_layers(builder, whole_layers, prefix, ending);
}

void weights_fail_missing(NetworkBuilder *builder, const char *names, const char *full_name) {
    if (!builder_ok(builder))
        return;
    bool whole_layers[MAX_LAYERS] = {0};
    NetworkBuilder other = *builder;
    if (builder->layer != NO_LAYER) {
        for (other.layer = 0; other.layer < MAX_LAYERS; other.layer++)
            whole_layers[other.layer] = weights_exist(&other, names);
    } else {
        /* Every layout has these, though they may not have been read yet. */
        weights_skip(builder, EMBEDDING_NAMES);
        weights_skip(builder, HEAD_NAMES);
    }

    char found[MAX_LISTED * 72] = "";
    size_t count = 0;
    for (size_t i = 0; i < builder->source->tensor_count && count <= MAX_LISTED; i++) {
        const char *name = builder->source->tensors[i].name;
        if (builder->used[i] || !might_stand_in(builder, whole_layers, name))
            continue;
        size_t length = strlen(found);
        snprintf(found + length, sizeof found - length, "%s%s", count > 0 ? ", " : "",
                 count < MAX_LISTED ? name : "and others");
        count++;
    }
    if (count == 0)
        builder_fail(builder, STATUS_DAMAGED, "the tensor %s is missing; the model is incomplete", full_name);
    else
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "this layout of %s is not supported: the tensor %s is missing, and the file has %s",
                     builder->network->family, full_name, found);
}
