/* Lets a message from the previous loop change an input of a looped layer. A small network sees both, and
 * says for each value how much of the message to add and how much of the input to forget. */
#ifndef RUNTIME_LAYERS_MESSAGE_GATE_H
#define RUNTIME_LAYERS_MESSAGE_GATE_H

#include "runtime/builder/builder.h"

typedef struct {
    const char *down, *gain, *forget;
} MessageGateNames;

typedef struct {
    const MessageGateNames *names;
    uint32_t width, rank;
    float norm_epsilon;
    uint32_t uses;                /* by each token, for the speed estimate */
    const Layer *input, *message; /* each turns rows of the stream into rows of `width` values */
} MessageGateSpec;

/* A layer that turns rows of the stream into the changed input. */
const Layer *message_gate_create(NetworkBuilder *builder, const MessageGateSpec *spec);

#endif
