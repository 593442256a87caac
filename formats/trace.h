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

enum { TRACE_MOST_EXTRAS = 32 };

/* What a trace may say of one layer of one token, beyond the experts that it chose. */
typedef struct {
    /* The router's scores for the top_k chosen experts and then for the runners-up, each as a multiple of the
     * last chosen one's. NULL if none were recorded. */
    const float *scores;
    uint16_t runners_up[TRACE_MOST_EXTRAS]; /* the best experts that were not chosen, best first */
    uint32_t runner_up_count;
    uint16_t guesses[TRACE_MOST_EXTRAS]; /* what the look-ahead expected this layer to choose, best first */
    uint32_t guess_count;
} TraceDetail;

/* Its pointers are valid until the next token is read. */
typedef struct {
    /* layers x top_k, or NULL at the end of the file. A layer may name an expert more than once. */
    const uint16_t *routes;
    const TraceDetail *details; /* one for each layer */
    bool prompt;
    bool starts_conversation;
} TraceToken;

typedef struct TraceReader TraceReader;

/* The path may be a pipe. A malformed trace is STATUS_DAMAGED, with the line in the message. */
Status trace_open(const char *path, TraceReader **reader);
const TraceHeader *trace_header(const TraceReader *reader);
/* Returns the size of one of the layer's experts, or 0 if the trace has no sizes. */
uint64_t trace_expert_bytes(const TraceReader *reader, uint32_t layer);
Status trace_next(TraceReader *reader, TraceToken *token);
void trace_close(TraceReader *reader);

#endif
