/* The inside of the expert cache, shared by its parts: serving a layer (expert_cache.c), reading on a guess
 * (guesses.c), teaching the policy (learning.c), filling free slots (warming.c), giving memory back
 * (retiring.c) and trading with a faster tier (upper_tier.c). */
#ifndef CACHE_EXPERT_CACHE_STATE_H
#define CACHE_EXPERT_CACHE_STATE_H

#include "cache/guesses.h"
#include "cache/loader.h"
#include "cache/policy/profile.h"
#include "cache/retiring.h"
#include "cache/serving.h"
#include "cache/slots.h"
#include "cache/upper_tier.h"
#include "cache/warming.h"

/* The most experts that are read at once. Each load has a fixed cost in metadata. */
enum { MAX_LOADS = 96 };

/* The current layer until the first has begun. It acts as -1: adding a distance of 1 wraps round to layer
 * 0. */
#define BEFORE_FIRST_LAYER UINT32_MAX

typedef enum {
    LOAD_DEMAND,  /* The current layer needs the expert. */
    LOAD_HINT,    /* A later layer is guessed to need it. */
    LOAD_WARMING, /* A slot is free, and earlier runs used it. */
} LoadPurpose;

/* An expert is pinned while it is needed, awaited, held, kept or being read. */
typedef struct {
    bool needed : 1;   /* by the current layer, and not yet released */
    bool handed : 1;   /* its early extents have been handed out */
    bool awaited : 1;  /* read on a guess about a layer that has not routed yet */
    bool hinted : 1;   /* a hint brought it, and nothing has used it since */
    bool streamed : 1; /* it counts against the window */
    bool guessed : 1;  /* a guess about the current token named it */
    bool held : 1;     /* the upper tier is copying it */
    bool kept : 1;     /* for the current layer's further rows */
} ExpertState;

/* Experts of one layer, first in first out. Each enters at most once between two resets. */
typedef struct {
    uint16_t *experts;
    uint32_t head, tail;
} ExpertFifo;

typedef struct {
    uint16_t expert;
    bool resident; /* when the guess was made */
    bool started;
    GuessClues clues; /* Prefill sets only their rank, and no confidence. */
    float confidence;
} Guess;

/* The guesses about one layer that were made from one distance. */
typedef struct {
    Guess *guesses;       /* likeliest first */
    uint32_t count, next; /* `next` is the first that has not been considered for reading */
    uint32_t layer, distance;
    bool certain; /* These are no guesses, so the governor neither filters them nor learns from them. */
} GuessList;

struct ExpertCache {
    const ExpertLayout *layout;
    CacheShape shape;
    CacheOptions options;
    Arena *arena;
    ReadQueue *queue;
    Policy *policy;
    Profile *profile;
    Slots *slots;
    UpperTier upper; /* zeroed if there is none */
    /* The upper tier polls while it waits for its copies. When the cache has called it, the cache is half way
     * through a change, so such a poll moves the reads that were begun and begins no others. */
    bool calling_upper;
    Loader *loader;
    ExpertState *states; /* by key */
    CacheCounters counters;

    /* The current pass. */
    bool in_pass, prefilling, verifying;
    TextRows sequences[MAX_TEXTS];
    uint32_t sequence_count;

    /* The current layer. */
    uint32_t layer, unreleased;
    bool more_rows; /* it will begin again */
    uint32_t kept_count;
    double work_began;  /* when the layer began, moved later by all its waiting for the disk */
    uint32_t *uses;     /* for each expert, how many of the pass's tokens chose it */
    ExpertFifo missing; /* waiting for a slot and a read */
    ExpertFifo retry;   /* likewise, after a hint or warming read that was cancelled or failed */
    ExpertFifo landed;  /* just read, and waiting to be handed out */
    ExpertFifo hits;    /* already in a slot, and waiting to be handed out */
    /* Prefill holds at most `window` experts on their way through, so that it leaves the rest alone. */
    uint32_t window, streaming;
    ReadRequest failure; /* of a needed expert, if its error is set */

    Governor governor;
    /* [distance][resident][several rows]. Distance 0 is for the first layer, whose guesses come from a very
     * different stream. */
    GuessConfidence confidences[MAX_LOOK_AHEAD + 1][2][2];
    GuessList lists[MAX_LOOK_AHEAD][MAX_LOOK_AHEAD]; /* [layer % MAX_LOOK_AHEAD][distance - 1] */
    TokenCost token; /* Until a pass ends, its times and bytes_read are the counters at the start. */

    ExpertKey *warming_order;
    uint32_t warming_next, warming_count;
};

static inline ExpertKey cache_key(const ExpertCache *cache, uint32_t layer, uint32_t expert) {
    return shape_key(cache->shape, layer, expert);
}

static inline bool cache_is_above(const ExpertCache *cache, ExpertKey key) {
    return cache->upper.slots && slots_find(cache->upper.slots, key);
}

/* Returns whether the expert has a slot in either tier, even if it is still being read. */
static inline bool cache_has(const ExpertCache *cache, ExpertKey key) {
    return slots_find(cache->slots, key) || cache_is_above(cache, key);
}

/* Returns whether that is so for every expert of the layer. */
bool cache_has_layer(const ExpertCache *cache, uint32_t layer);
/* Gives the expert a slot and starts reading it. Returns false if no slot or no load is available now. */
bool cache_start_load(ExpertCache *cache, ExpertKey key, LoadPurpose purpose);
/* Gives the address of each extent of an expert that has a slot. */
void cache_find_extents(const ExpertCache *cache, ExpertKey key, uint8_t **places);
/* Pins or unpins the expert's slot, as its state requires. */
void cache_update_pin(ExpertCache *cache, ExpertKey key);
/* Takes the expert out of prefill's window, if it is in it. */
void cache_end_streaming(ExpertCache *cache, ExpertKey key);

/* Tells the policy which text each row that it will observe during the pass belongs to. */
void learning_begin_pass(ExpertCache *cache);
/* Teaches the policy and the profile the current layer's routing, as far as its tokens are sure to be kept.
 */
void learning_observe_layer(ExpertCache *cache, Routing routing);

Status guesses_init(ExpertCache *cache);
void guesses_release(ExpertCache *cache);
void guesses_begin_token(ExpertCache *cache);
void guesses_end_token(ExpertCache *cache);
/* Records which guesses about the current layer came true, and stops reading the others. The layer's
 * experts must be marked as needed first. */
void guesses_resolve(ExpertCache *cache);
/* Tells the queue how many bytes of guesses it may have in flight just now. */
void guesses_set_window(ExpertCache *cache);
/* Starts reading the best guess that is left. False if there is none. */
bool guesses_start_next(ExpertCache *cache);
/* Forgets every guess and frees its slot for eviction. */
void guesses_drop_all(ExpertCache *cache);

/* Starts reading the most used expert that is absent, into a free slot. False if there is none. */
bool warming_start_next(ExpertCache *cache);

#endif
