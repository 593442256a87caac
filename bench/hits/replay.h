/* Replays a routing trace against caches of several sizes. The counting rules are in
 * docs/guide/hit-rates.md. */
#ifndef BENCH_HITS_REPLAY_H
#define BENCH_HITS_REPLAY_H

#include "cache/policy/policy.h"
#include "formats/trace.h"

typedef enum { TOKEN_DECODED, TOKEN_PROMPT, TOKEN_STARTS_PROMPT } TokenRole;

/* A whole trace in memory, since Belady's rule looks into the future. */
typedef struct {
    TraceHeader header;
    size_t tokens, decoded;
    uint16_t *routes; /* tokens x layers x top_k */
    uint8_t *roles;   /* a TokenRole for each token */
} Recording;

/* Refuses a trace with no decoded token. Free the recording even after a failure. */
Status recording_load(const char *path, Recording *recording);
void recording_free(Recording *recording);

/* What happened at one size. The caller zeroes it and sets `slots`, to top_k at least. */
typedef struct {
    uint32_t slots;
    uint64_t misses, prompt_misses;
    double cpu_seconds; /* in the policy and the victim search */
} HitCounts;

/* Prompts go through in chunks of up to `chunk` tokens. */
Status replay_policy(const Recording *recording, PolicyKind kind, uint32_t chunk, HitCounts *tallies,
                     size_t count);
/* Evicts the expert whose next use is farthest off, which no policy can beat. */
Status replay_belady(const Recording *recording, HitCounts *tallies, size_t count);

#endif
