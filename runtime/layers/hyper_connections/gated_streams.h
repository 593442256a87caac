/* Qwen4's hyper-connections. The residual stream is several streams side by side. A layer reads their mean,
 * taken through a gate for each value, and its output is added to each stream through a gate for that stream.
 */
#ifndef RUNTIME_LAYERS_HYPER_CONNECTIONS_GATED_STREAMS_H
#define RUNTIME_LAYERS_HYPER_CONNECTIONS_GATED_STREAMS_H

#include "runtime/layers/norm.h"

typedef struct {
    uint32_t streams, width; /* of each */
    uint32_t rank;           /* of the projection that makes the reading gates */
    float norm_epsilon, norm_offset;
} GatedStreamsSpec;

/* A norm with weights for every stream, which normalises each stream by itself. */
const Norm *stream_norm_create(NetworkBuilder *builder, const GatedStreamsSpec *spec, const char *names);
void stream_norm_apply(const Norm *norm, const GatedStreamsSpec *spec, Pass *pass, Buffer in, Buffer out);

typedef struct {
    const char *norm, *down, *up;
    const char *write_gates; /* NULL for a reader that no writing follows */
} GatedStreamsNames;

/* Turns rows of the stream into rows of `width` values. */
const Layer *gated_reader_create(NetworkBuilder *builder, const GatedStreamsSpec *spec,
                                 const GatedStreamsNames *names);
/* A step that runs `inner` on what the reader gives, and adds its output to the streams. */
const Layer *gated_residual_create(NetworkBuilder *builder, const Layer *reader, const Layer *inner);

#endif
