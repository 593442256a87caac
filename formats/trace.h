/* Reads routing traces: which experts each token chose in each layer, as text, plain or compressed
 * with zstd. docs/reference/file-formats.md specifies the format. Memory use does not grow with the file. */
#ifndef FORMATS_TRACE_H
#define FORMATS_TRACE_H

#include <stdbool.h>
#include <stdint.h>

#include "io/base/error.h"

typedef struct {
    char model[128];
    uint32_t layers, experts, top_k; /* `layers` counts MoE layers only */
} TraceHeader;

typedef struct {
    const uint16_t *routes; /* layers x top_k, valid until the next call; NULL at the end of the file */
    bool prompt;
    bool starts_conversation;
} TraceToken;

typedef struct TraceReader TraceReader;

/* The path may be a pipe. A malformed trace is STATUS_DAMAGED, with the line in the message. */
Status trace_open(const char *path, TraceReader **reader);
const TraceHeader *trace_header(const TraceReader *reader);
Status trace_next(TraceReader *reader, TraceToken *token);
void trace_close(TraceReader *reader);

#endif
