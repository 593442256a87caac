/* Creates the expert cache, and serves each layer of a pass: it sorts the layer's experts into hits and
 * misses, reads the misses, and hands all of them out as they become ready. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "cache/expert_cache_state.h"

enum {
    /* Prefill's misses pass through a window of one in WINDOW_SHARE slots, but at most MAX_WINDOW. A wider
       one keeps more reads in flight, and evicts more of what decoding will need. */
    WINDOW_SHARE = 8,
    MAX_WINDOW = 64,
    /* A take ends once its experts have been chosen this many times, so that their slots come back soon. */
    BATCH_USES = 512,
};

/* Between VRAM and the disk, RAM is much the nearer to VRAM: a disk is about ten times slower than the bus.
 */
#define RAM_READINESS 0.75f

static void fifo_push(ExpertFifo *fifo, uint32_t expert) {
    fifo->experts[fifo->tail++] = (uint16_t)expert;
}

static bool fifo_is_empty(const ExpertFifo *fifo) {
    return fifo->head == fifo->tail;
}

/* The four FIFOs share one allocation, which starts at the first's array. */
static void reset_fifos(ExpertCache *cache) {
    ExpertFifo *fifos[] = {&cache->missing, &cache->landed, &cache->hits, &cache->retry};
    uint16_t *storage = cache->missing.experts;
    for (size_t i = 0; i < COUNT_OF(fifos); i++)
        *fifos[i] = (ExpertFifo){.experts = storage + i * cache->shape.experts};
}

void cache_update_pin(ExpertCache *cache, ExpertKey key) {
    ExpertState state = cache->states[key];
    if (slots_find(cache->slots, key))
        slots_pin(cache->slots, key,
                  state.needed || state.awaited || state.held || state.kept ||
                      loader_find(cache->loader, key));
}

void cache_end_streaming(ExpertCache *cache, ExpertKey key) {
    if (cache->states[key].streamed)
        cache->streaming--;
    cache->states[key].streamed = false;
}

bool cache_start_load(ExpertCache *cache, ExpertKey key, LoadPurpose purpose) {
    bool streams = purpose != LOAD_WARMING && cache->prefilling;
    if (loader_active(cache->loader) == MAX_LOADS || (streams && cache->streaming >= cache->window))
        return false;
    Admission admission = purpose == LOAD_WARMING ? ADMIT_TO_FREE : ADMIT_DEMAND;
    /* Only the default policy raises the worth of a guessed expert, so only it can weigh one against a
     * victim. */
    if (purpose == LOAD_HINT && !streams && cache->options.policy == POLICY_LFU)
        admission = ADMIT_OVER_COLDER;
    uint8_t *slot = slots_admit(cache->slots, key, admission);
    if (!slot)
        return false;
    cache->states[key].hinted = purpose == LOAD_HINT;
    cache->states[key].streamed = streams;
    if (streams)
        cache->streaming++;
    loader_start(cache->loader, key, slot, purpose == LOAD_DEMAND ? READ_DEMAND : READ_HINT, purpose);
    return true;
}

static void load_ended(void *owner, const Load *load) {
    ExpertCache *cache = owner;
    ExpertState *state = &cache->states[load->key];
    uint32_t expert = load->key % cache->shape.experts;
    if (load->tag != LOAD_WARMING)
        cache->counters.bytes_read += load_bytes_issued(load);
    if (!load->failure && !load->cancelled) {
        if (state->needed)
            fifo_push(&cache->landed, expert);
        cache_update_pin(cache, load->key);
        return;
    }
    slots_drop(cache->slots, load->key);
    cache_end_streaming(cache, load->key);
    /* Only a demand's failure is reported. An expert whose hint or warming read fell short is read again. */
    if (state->needed && load->tag != LOAD_DEMAND)
        fifo_push(&cache->retry, expert);
    else if (state->needed && load->failure && !cache->failure.error)
        cache->failure = *load->failure;
}

static void reclaim_slab(void *borrower, uint32_t slab) {
    ExpertCache *cache = borrower;
    assert(!slots_has_pins(cache->slots, slab));
    slots_vacate(cache->slots, slab);
}

static Status create_parts(ExpertCache *cache, Arena *arena) {
    cache->states = calloc(layout_key_count(cache->layout), sizeof *cache->states);
    cache->warming_order = calloc(layout_key_count(cache->layout), sizeof *cache->warming_order);
    cache->uses = calloc(cache->shape.experts, sizeof *cache->uses);
    cache->missing.experts = calloc(cache->shape.experts, 4 * sizeof(uint16_t));
    if (!cache->states || !cache->warming_order || !cache->uses || !cache->missing.experts)
        return FAIL_NO_MEMORY();
    reset_fifos(cache);
    TRY(guesses_init(cache));
    TRY(policy_create(cache->options.policy, cache->shape, cache->options.texts, &cache->policy));
    TRY(profile_create(cache->shape, &cache->profile));
    TRY(slots_create(arena, cache->layout, cache->policy, cache->options.slots, &cache->slots));
    return loader_create(cache->layout, cache->queue, MAX_LOADS, load_ended, cache, &cache->loader);
}

Status expert_cache_create(const ExpertLayout *layout, Arena *arena, ReadQueue *queue, CacheOptions options,
                           ExpertCache **out) {
    ExpertCache *cache = malloc(sizeof *cache);
    if (!cache)
        return FAIL_NO_MEMORY();
    *cache = (ExpertCache){
        .layout = layout, .shape = layout->shape, .options = options, .arena = arena, .queue = queue};
    cache->window = max_u64(min_u64(options.slots / WINDOW_SHARE, MAX_WINDOW), layout->shape.top_k);
    Status status = create_parts(cache, arena);
    if (status != STATUS_OK) {
        expert_cache_destroy(cache);
        return status;
    }
    arena_set_borrower(arena, reclaim_slab, cache);
    *out = cache;
    return STATUS_OK;
}

size_t expert_cache_bytes(const ExpertLayout *layout, ArenaShape arena, PolicyKind policy, uint32_t texts) {
    return policy_bytes(policy, layout->shape, texts) + profile_bytes(layout->shape) +
           slots_bytes(layout, arena) + loader_bytes(layout, MAX_LOADS) +
           layout_key_count(layout) * (sizeof(ExpertState) + sizeof(ExpertKey));
}

void expert_cache_destroy(ExpertCache *cache) {
    if (!cache)
        return;
    loader_destroy(cache->loader);
    slots_destroy(cache->slots);
    profile_destroy(cache->profile);
    policy_destroy(cache->policy);
    guesses_release(cache);
    free(cache->states);
    free(cache->warming_order);
    free(cache->uses);
    free(cache->missing.experts);
    free(cache);
}

/* Starts reading as many of the FIFO's experts as it can. Returns whether that was all of them. */
static bool start_fifo(ExpertCache *cache, ExpertFifo *fifo) {
    while (!fifo_is_empty(fifo)) {
        ExpertKey key = cache_key(cache, cache->layer, fifo->experts[fifo->head]);
        if (!cache_start_load(cache, key, LOAD_DEMAND))
            return false;
        fifo->head++;
    }
    return true;
}

/* Returns whether every expert that the layer lacks is now being read. */
static bool start_demands(ExpertCache *cache) {
    return start_fifo(cache, &cache->retry) && start_fifo(cache, &cache->missing);
}

/* Misses go first. Guesses and warming only use a disk that would otherwise be idle. */
void expert_cache_start_reads(ExpertCache *cache) {
    bool all_started = start_demands(cache);
    guesses_set_window(cache);
    read_queue_advance(cache->queue, false);
    while (all_started && read_queue_has_room_for_hint(cache->queue)) {
        bool started = guesses_start_next(cache) || warming_start_next(cache);
        if (!started)
            break;
        read_queue_advance(cache->queue, false);
    }
}

void expert_cache_poll(ExpertCache *cache) {
    if (cache->calling_upper)
        read_queue_advance(cache->queue, false);
    else if (cache->in_pass)
        expert_cache_start_reads(cache);
}

typedef enum { USE_HIT, USE_PREFETCHED, USE_MISS } UseKind;

/* Puts a needed expert in the fifo that it will be handed out or read from, and returns how it counts. */
static UseKind enqueue_needed(ExpertCache *cache, uint32_t expert) {
    ExpertKey key = cache_key(cache, cache->layer, expert);
    ExpertState state = cache->states[key];
    Load *load = loader_find(cache->loader, key);
    if (load) {
        load_promote(load);
        return !load->cancelled && load_bytes_issued(load) > 0 ? USE_PREFETCHED : USE_MISS;
    }
    if (!slots_find(cache->slots, key)) {
        fifo_push(&cache->missing, expert);
        return USE_MISS;
    }
    /* An expert in prefill's window is handed out before the hits, to make way for the next read. */
    fifo_push(state.streamed ? &cache->landed : &cache->hits, expert);
    return state.hinted ? USE_PREFETCHED : USE_HIT;
}

static void need_expert(ExpertCache *cache, uint32_t expert) {
    ExpertKey key = cache_key(cache, cache->layer, expert);
    ExpertState *state = &cache->states[key];
    if (cache_is_above(cache, key)) {
        cache->counters.hits++;
        cache->counters.upper_hits++;
        state->needed = state->hinted = state->guessed = false;
        return;
    }
    UseKind kind = enqueue_needed(cache, expert);
    if (kind == USE_HIT)
        cache->counters.hits++;
    else if (kind == USE_PREFETCHED)
        cache->counters.prefetched++;
    else
        cache->counters.misses++;
    if (state->guessed && kind != USE_HIT)
        cache->counters.guessed_misses++;
    state->hinted = state->guessed = false;
    cache->unreleased++;
    cache_update_pin(cache, key);
}

void expert_cache_begin_pass(ExpertCache *cache, PassKind kind, const TextRows *sequences, uint32_t count) {
    assert(!cache->in_pass && count <= MAX_TEXTS);
    cache->in_pass = true;
    cache->prefilling = kind == PASS_PREFILL;
    cache->verifying = kind == PASS_VERIFY;
    memcpy(cache->sequences, sequences, count * sizeof *sequences);
    cache->sequence_count = count;
    cache->layer = BEFORE_FIRST_LAYER;
    cache->more_rows = false;
    learning_begin_pass(cache);
    guesses_begin_token(cache);
}

void expert_cache_expect_more_rows(ExpertCache *cache, bool more) {
    cache->more_rows = more;
}

/* Keeps an expert for the layer's further rows, if that leaves slots for the others to pass through. */
static void keep_if_room(ExpertCache *cache, ExpertKey key) {
    uint32_t slabs = arena_slabs_for_slots(cache->arena) - arena_retired_slabs(cache->arena);
    uint32_t slots =
        min_u64(layout_slots_in_slabs(cache->layout, arena_shape(cache->arena).slab_bytes, slabs),
                cache->options.slots);
    if (cache->states[key].kept || cache->kept_count + cache->window >= slots)
        return;
    cache->states[key].kept = true;
    cache->kept_count++;
}

static void stop_keeping(ExpertCache *cache) {
    for (uint32_t expert = 0; cache->kept_count > 0; expert++) {
        ExpertKey key = cache_key(cache, cache->layer, expert);
        if (!cache->states[key].kept)
            continue;
        cache->states[key].kept = false;
        cache->kept_count--;
        cache_update_pin(cache, key);
    }
}

void expert_cache_begin_layer(ExpertCache *cache, uint32_t layer, Routing routing) {
    const uint16_t *routes = routing.routes;
    uint32_t tokens = routing.tokens;
    assert(cache->in_pass && cache->unreleased == 0);
    read_queue_advance(cache->queue, false);
    cache->layer = layer;
    cache->work_began = clock_seconds();
    reset_fifos(cache);
    memset(cache->uses, 0, cache->shape.experts * sizeof *cache->uses);
    for (size_t i = 0; i < (size_t)tokens * cache->shape.top_k; i++)
        cache->uses[routes[i]]++;
    if (cache->upper.slots) {
        cache->calling_upper = true;
        cache->upper.begin(cache->upper.user, layer, cache->uses);
        cache->calling_upper = false;
    }
    for (size_t i = 0; i < (size_t)tokens * cache->shape.top_k; i++)
        cache->states[cache_key(cache, layer, routes[i])].needed = true;
    guesses_resolve(cache);
    for (uint32_t expert = 0; expert < cache->shape.experts; expert++)
        if (cache->uses[expert] > 0)
            need_expert(cache, expert);
    if (!cache->more_rows)
        stop_keeping(cache);
    learning_observe_layer(cache, routing);
}

void cache_find_extents(const ExpertCache *cache, ExpertKey key, uint8_t **places) {
    const Extent *extents = layout_extents(cache->layout, key);
    uint8_t *at = slots_find(cache->slots, key);
    for (uint32_t i = 0; i < layout_layer(cache->layout, key)->extent_count; i++) {
        places[i] = at + read_skip(extents[i]);
        at += read_span(extents[i]);
    }
}

/* The experts that one call of expert_cache_take has collected so far. `uses` counts the times that they
 * were chosen. */
typedef struct {
    Arrival *arrivals;
    uint32_t count, limit, uses;
} Take;

static bool take_has_room(const Take *take) {
    return take->count < take->limit && take->uses < BATCH_USES;
}

static void hand_out(ExpertCache *cache, Take *take, uint32_t expert, bool whole) {
    ExpertKey key = cache_key(cache, cache->layer, expert);
    Arrival *arrival = &take->arrivals[take->count++];
    take->uses += cache->uses[expert];
    *arrival = (Arrival){.expert = (uint16_t)expert, .first = !cache->states[key].handed, .whole = whole};
    cache->states[key].handed = true;
    cache_find_extents(cache, key, (uint8_t **)arrival->extents);
}

static void take_fifo(ExpertCache *cache, Take *take, ExpertFifo *fifo) {
    while (take_has_room(take) && !fifo_is_empty(fifo)) {
        hand_out(cache, take, fifo->experts[fifo->head], true);
        fifo->head++;
    }
}

/* Takes the experts whose gate and up matrices have landed while their down matrices are still on the way. */
static void take_partly_landed(ExpertCache *cache, Take *take) {
    for (uint32_t expert = 0; expert < cache->shape.experts && take_has_room(take); expert++) {
        ExpertKey key = cache_key(cache, cache->layer, expert);
        ExpertState state = cache->states[key];
        const Load *load = state.needed && !state.handed ? loader_find(cache->loader, key) : NULL;
        if (load && load_has_early_extents(load))
            hand_out(cache, take, expert, false);
    }
}

static uint32_t take_ready(ExpertCache *cache, Arrival *arrivals) {
    /* While misses wait for slots, half the window computes as the other half loads. */
    Take take = {.arrivals = arrivals, .limit = MAX_ARRIVALS};
    if (!fifo_is_empty(&cache->missing))
        take.limit = min_u64((cache->window + 1) / 2, MAX_ARRIVALS);
    take_fifo(cache, &take, &cache->landed);
    take_fifo(cache, &take, &cache->hits);
    if (take.count == 0 || !cache->prefilling)
        take_partly_landed(cache, &take);
    return take.count;
}

static uint32_t failed_expert(const ExpertCache *cache) {
    const LayerExperts *layer = &cache->layout->layers[cache->layer];
    const Extent *extent = layer->extents;
    while (extent->file != cache->failure.extent.file || extent->offset != cache->failure.extent.offset)
        extent++;
    return (uint32_t)(extent - layer->extents) / layer->extent_count;
}

static Status report_failure(const ExpertCache *cache) {
    Status status = read_request_status(&cache->failure);
    error_set("%s (reading expert %u of MoE layer %u)", error_message(), failed_expert(cache), cache->layer);
    return status;
}

/* Only guesses, kept experts and the upper tier can be holding the slots that the layer is not using. */
static void unpin_speculative_slots(ExpertCache *cache) {
    stop_keeping(cache);
    guesses_drop_all(cache);
    if (cache->upper.slots) {
        cache->calling_upper = true;
        cache->upper.let_go(cache->upper.user);
        cache->calling_upper = false;
    }
}

static void wait_for_reads(ExpertCache *cache) {
    double start = clock_seconds();
    read_queue_step(cache->queue);
    double waited = clock_seconds() - start;
    cache->counters.waiting_seconds += waited;
    cache->work_began += waited;
}

Status expert_cache_take(ExpertCache *cache, Arrival arrivals[MAX_ARRIVALS], uint32_t *count) {
    *count = 0;
    bool guesses_dropped = false;
    while (cache->unreleased > 0) {
        /* Ready experts are handed out at once: the polls during their arithmetic will start the reads. */
        if (!cache->failure.error)
            *count = take_ready(cache, arrivals);
        if (*count > 0)
            break;
        expert_cache_start_reads(cache);
        if (cache->failure.error)
            return report_failure(cache);
        *count = take_ready(cache, arrivals);
        if (*count > 0)
            break;
        if (loader_active(cache->loader) > 0) {
            wait_for_reads(cache);
        } else if (!guesses_dropped) {
            unpin_speculative_slots(cache);
            guesses_dropped = true;
        } else {
            bool all_started = start_demands(cache);
            if (!all_started && loader_active(cache->loader) == 0)
                return FAIL(STATUS_NO_MEMORY, "no slot is left for an expert of MoE layer %u", cache->layer);
        }
    }
    return STATUS_OK;
}

void expert_cache_release(ExpertCache *cache, uint16_t expert) {
    ExpertKey key = cache_key(cache, cache->layer, expert);
    cache->states[key].needed = cache->states[key].handed = false;
    cache->unreleased--;
    if (cache->more_rows)
        keep_if_room(cache, key);
    cache_end_streaming(cache, key);
    cache_update_pin(cache, key);
}

void expert_cache_end_pass(ExpertCache *cache) {
    bool finished = cache->unreleased == 0 && cache->layer + 1 == cache->shape.layers;
    if (finished)
        guesses_end_token(cache);
    for (uint32_t expert = 0; cache->unreleased > 0; expert++)
        if (cache->states[cache_key(cache, cache->layer, expert)].needed)
            expert_cache_release(cache, (uint16_t)expert);
    unpin_speculative_slots(cache);
    loader_abandon_all(cache->loader);
    reset_fifos(cache);
    cache->failure.error = 0;
    cache->in_pass = false;
}

const CacheCounters *expert_cache_counters(const ExpertCache *cache) {
    return &cache->counters;
}

bool expert_cache_holds(const ExpertCache *cache, ExpertKey key) {
    return slots_find(cache->slots, key) && !loader_find(cache->loader, key);
}

float expert_cache_readiness(const ExpertCache *cache, uint32_t layer, uint16_t expert) {
    ExpertKey key = cache_key(cache, layer, expert);
    if (!cache_has(cache, key))
        return 0;
    if (!cache->upper.slots || cache_is_above(cache, key))
        return 1;
    return cache_has_layer(cache, layer) ? 0 : RAM_READINESS;
}

bool cache_has_layer(const ExpertCache *cache, uint32_t layer) {
    if (slots_held_of_layer(cache->slots, shape_original_layer(cache->shape, layer)) == cache->shape.experts)
        return true;
    if (!cache->upper.slots)
        return false;
    for (uint32_t expert = 0; expert < cache->shape.experts; expert++)
        if (!cache_has(cache, cache_key(cache, layer, expert)))
            return false;
    return true;
}
