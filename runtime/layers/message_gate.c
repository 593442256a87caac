#include "runtime/layers/message_gate.h"

#include "kernels/mixing.h"

typedef struct {
    Layer layer;
    MessageGateSpec spec;
    Matrix down, gain, forget;
} MessageGate;

typedef struct {
    Buffer message;
    Operand both; /* the input and the message side by side, normalised */
    Operand narrow;
    Buffer factors; /* the gains, and then the losses */
} MessageGateScratch;

static MessageGateScratch take_scratch(const MessageGateSpec *spec, Scratch *scratch, uint32_t rows) {
    MessageGateScratch taken;
    taken.message = scratch_buffer(scratch, rows, spec->width);
    taken.both = scratch_new_operand(scratch, rows, 2 * spec->width);
    taken.narrow = scratch_new_operand(scratch, rows, spec->rank);
    taken.factors = scratch_buffer(scratch, rows, 2 * spec->width);
    return taken;
}

static void measure(const Layer *layer, Scratch *scratch, Buffer stream) {
    const MessageGateSpec *spec = &((const MessageGate *)layer)->spec;
    take_scratch(spec, scratch, stream.rows);
    layer_measure(spec->input, scratch, stream);
    layer_measure(spec->message, scratch, stream);
}

static Status forward(const Layer *layer, Pass *pass, Buffer stream, Buffer out) {
    const MessageGate *gate = (const MessageGate *)layer;
    const MessageGateSpec *spec = &gate->spec;
    MessageGateScratch work = take_scratch(spec, &pass->scratch, stream.rows);
    TRY(layer_run(spec->input, pass, stream, out));
    TRY(layer_run(spec->message, pass, stream, work.message));

    Device *device = pass->device;
    uint32_t width = spec->width;
    Buffer no_weight = {.columns = width};
    device->ops->rms_norm(device, buffer_columns(work.both.values, 0, width), out, no_weight,
                          spec->norm_epsilon);
    device->ops->rms_norm(device, buffer_columns(work.both.values, width, width), work.message, no_weight,
                          spec->norm_epsilon);
    device->ops->multiply(device, &work.both, &(Product){.weights = &gate->down, .out = work.narrow.values},
                          1);
    Product products[] = {{.weights = &gate->gain, .out = buffer_columns(work.factors, 0, width)},
                          {.weights = &gate->forget, .out = buffer_columns(work.factors, width, width)}};
    device->ops->multiply(device, &work.narrow, products, COUNT_OF(products));
    /* A cap of 1 is tanh. */
    device->ops->soft_cap(device, work.factors, 1);
    device->ops->mixing->add_message(device, out, work.message, work.factors);
    return STATUS_OK;
}

static void keep_matrix(NetworkBuilder *builder, const char *names, uint32_t rows, uint32_t columns,
                        uint32_t uses, Matrix *matrix) {
    weights_matrix(builder, names, rows, columns, matrix);
    if (builder_ok(builder))
        builder->network->workloads->uses = uses;
}

const Layer *message_gate_create(NetworkBuilder *builder, const MessageGateSpec *spec) {
    MessageGate *gate = builder_allocate(builder, sizeof *gate);
    if (!gate)
        return NULL;
    *gate = (MessageGate){.layer = {.forward = forward, .measure = measure}, .spec = *spec};
    keep_matrix(builder, spec->names->down, spec->rank, 2 * spec->width, spec->uses, &gate->down);
    keep_matrix(builder, spec->names->gain, spec->width, spec->rank, spec->uses, &gate->gain);
    keep_matrix(builder, spec->names->forget, spec->width, spec->rank, spec->uses, &gate->forget);
    NETWORK_NEEDS(builder->network, builder->layer, soft_cap);
    NETWORK_NEEDS(builder->network, builder->layer, mixing);
    return &gate->layer;
}
