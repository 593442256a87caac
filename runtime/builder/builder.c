#include "runtime/builder/builder.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void builder_fail(NetworkBuilder *builder, Status status, const char *format, ...) {
    if (!builder_ok(builder))
        return;
    char text[768];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    builder->status = FAIL(status, "%s: %s", builder->source->path, text);
}

void *builder_allocate(NetworkBuilder *builder, size_t bytes) {
    void *memory = builder_ok(builder) ? network_allocate(builder->network, bytes) : NULL;
    if (!memory)
        builder_fail(builder, STATUS_NO_MEMORY, "out of memory while describing the model");
    return memory;
}

static bool has_room(NetworkBuilder *builder, uint32_t count, uint32_t limit, const char *things) {
    if (count == limit)
        builder_fail(builder, STATUS_UNSUPPORTED, "the model needs more than the limit of %u %s", limit,
                     things);
    return builder_ok(builder);
}

void builder_add_step(NetworkBuilder *builder, const Layer *step) {
    Network *network = builder->network;
    if (!has_room(builder, network->step_count, MAX_STEPS, "steps in a pass"))
        return;
    network->step_layers[network->step_count] = (int16_t)builder->layer;
    network->steps[network->step_count++] = step;
}

void builder_add_step_before_last(NetworkBuilder *builder, const Layer *step) {
    Network *network = builder->network;
    uint32_t count = network->step_count;
    builder_add_step(builder, step);
    if (!builder_ok(builder) || count == 0 || network->step_layers[count - 1] != builder->layer)
        return;
    network->steps[count] = network->steps[count - 1];
    network->steps[count - 1] = step;
}

void builder_add_state(NetworkBuilder *builder, Layer *layer) {
    Network *network = builder->network;
    if (!has_room(builder, network->stateful_count, MAX_LAYERS, "caches and recurrent states"))
        return;
    network->state_layers[network->stateful_count] = (int16_t)builder->layer;
    layer->state_index = network->stateful_count++;
    network->stateful[layer->state_index] = layer;
}

void builder_count_attention(NetworkBuilder *builder, uint64_t width, uint64_t reach) {
    Network *network = builder->network;
    if (reach > 0)
        network->bounded_width += width;
    else
        network->attention_width += width;
    network->bounded_work += width * reach;
}

void builder_use_kernel(NetworkBuilder *builder, KernelCheck check) {
    KernelUse *use = builder_allocate(builder, sizeof *use);
    if (!use)
        return;
    *use = (KernelUse){.next = builder->network->kernel_uses, .layer = builder->layer, .check = check};
    builder->network->kernel_uses = use;
}

void builder_share_device(NetworkBuilder *builder, int first) {
    for (int layer = first + 1; layer <= builder->layer; layer++)
        builder->network->placements[layer + 1].follows_previous = true;
}

void builder_add_preparation(NetworkBuilder *builder, Preparation *preparation) {
    Network *network = builder->network;
    if (!has_room(builder, network->preparation_count, MAX_PREPARATIONS, "kinds of RoPE and shared tables"))
        return;
    preparation->index = network->preparation_count++;
    network->preparations[preparation->index] = preparation;
}
