/* Guesses about layers that have not routed yet: reading them while the disk would idle, and judging
 * them afterwards. A guess takes a slot only at the moment when its read can start. */
#include <math.h>
#include <stdlib.h>

#include "cache/expert_cache_state.h"

enum { LISTS = MAX_LOOK_AHEAD * MAX_LOOK_AHEAD };

/* The window limits the bytes of guesses in flight. The least is about two of the queue's pieces: enough
 * to keep the disk busy between polls, and little for a demand to wait behind. */
#define LEAST_WINDOW (5 * MIB / 4)
/* Prefill uses the widest, since its guesses are nearly all right and its polls are further apart. */
#define WIDEST_WINDOW (16 * MIB)

static GuessList *list_at(ExpertCache *cache, uint32_t index) {
    return &cache->lists[index / MAX_LOOK_AHEAD][index % MAX_LOOK_AHEAD];
}

static GuessList *list_about(ExpertCache *cache, uint32_t layer, uint32_t distance) {
    return &cache->lists[layer % MAX_LOOK_AHEAD][distance - 1];
}

Status guesses_init(ExpertCache *cache) {
    governor_init(&cache->governor, cache->options.prefetch);
    for (uint32_t distance = 0; distance <= MAX_LOOK_AHEAD; distance++)
        for (int resident = 0; resident < 2; resident++)
            for (int several = 0; several < 2; several++)
                confidence_init(&cache->confidences[distance][resident][several], cache->shape.top_k);
    for (uint32_t i = 0; i < LISTS; i++) {
        GuessList *list = list_at(cache, i);
        list->guesses = calloc(cache->shape.experts, sizeof *list->guesses);
        if (!list->guesses)
            return FAIL_NO_MEMORY();
    }
    return STATUS_OK;
}

void guesses_release(ExpertCache *cache) {
    for (uint32_t i = 0; i < LISTS; i++)
        free(list_at(cache, i)->guesses);
}

static TokenCost counters_now(const ExpertCache *cache) {
    return (TokenCost){.seconds = clock_seconds(),
                       .waiting_seconds = cache->counters.waiting_seconds,
                       .layers = cache->shape.layers,
                       .disk_busy_seconds = read_queue_busy_seconds(cache->queue),
                       .bytes_read = cache->counters.bytes_read};
}

void guesses_begin_token(ExpertCache *cache) {
    cache->token = counters_now(cache);
}

void guesses_end_token(ExpertCache *cache) {
    if (cache->prefilling)
        return;
    TokenCost now = counters_now(cache);
    TokenCost *cost = &cache->token;
    cost->seconds = now.seconds - cost->seconds;
    cost->waiting_seconds = now.waiting_seconds - cost->waiting_seconds;
    cost->disk_busy_seconds = now.disk_busy_seconds - cost->disk_busy_seconds;
    cost->bytes_read = now.bytes_read - cost->bytes_read;
    governor_record_token(&cache->governor, cost);
}

bool expert_cache_wants_guesses(const ExpertCache *cache, uint32_t layer, uint32_t distance) {
    if (layer >= cache->shape.layers || cache_has_layer(cache, layer))
        return false;
    if (cache->prefilling)
        return distance == 1 && cache->options.prefetch != PREFETCH_OFF;
    return governor_looks_ahead(&cache->governor, distance);
}

static bool has_several_rows(const ExpertCache *cache) {
    return cache->sequence_count > 1 || cache->sequences[0].rows > 1;
}

/* Returns the rank of the guess at `place` in a list of `count`. A rank of top-k or more marks a runner-up,
 * which is not expected to be chosen. Only a lone token's list has those, so the places in a list for
 * several tokens are scaled down to ranks below top-k. */
static uint32_t rank_of_place(const ExpertCache *cache, uint32_t place, uint32_t count) {
    return has_several_rows(cache) ? place * cache->shape.top_k / count : place;
}

static GuessConfidence *confidence_for(ExpertCache *cache, const GuessList *list, const Guess *guess) {
    uint32_t distance = list->layer == 0 ? 0 : list->distance;
    return &cache->confidences[distance][guess->resident ? 1 : 0][has_several_rows(cache) ? 1 : 0];
}

static void sort_by_confidence(ExpertCache *cache, GuessList *list, const float *margins) {
    for (uint32_t i = 0; i < list->count; i++) {
        Guess guess = list->guesses[i];
        guess.clues.margin = margins ? margins[i] : 0;
        guess.clues.chance = policy_chance(cache->policy, list->layer, guess.expert);
        guess.confidence =
            list->certain ? 1 : confidence_of(confidence_for(cache, list, &guess), guess.clues);
        uint32_t place = i;
        for (; place > 0 && list->guesses[place - 1].confidence < guess.confidence; place--)
            list->guesses[place] = list->guesses[place - 1];
        list->guesses[place] = guess;
    }
}

/* A guess is a reason to keep a resident expert, whether or not anything is read. */
static void tell_policy(ExpertCache *cache, const GuessList *list) {
    ExpertGuess weighted[MAX_GUESSES];
    for (uint32_t i = 0; i < list->count; i++)
        weighted[i] = (ExpertGuess){list->guesses[i].expert, list->guesses[i].confidence};
    policy_look_ahead(cache->policy, list->layer, weighted, list->count);
}

static void make_list(ExpertCache *cache, uint32_t distance, const uint16_t *experts, const float *margins,
                      uint32_t count, bool certain) {
    GuessList *list = list_about(cache, cache->layer + distance, distance);
    *list = (GuessList){.guesses = list->guesses,
                        .count = cache->prefilling ? count : min_u64(count, MAX_GUESSES),
                        .layer = cache->layer + distance,
                        .distance = distance,
                        .certain = certain};
    for (uint32_t place = 0; place < list->count; place++) {
        ExpertKey key = cache_key(cache, list->layer, experts[place]);
        uint32_t rank = rank_of_place(cache, place, count);
        list->guesses[place] =
            (Guess){.expert = experts[place], .resident = cache_has(cache, key), .clues.rank = rank};
        if (distance == 1 && rank < cache->shape.top_k)
            cache->states[key].guessed = true;
    }
    if (cache->prefilling)
        return;
    sort_by_confidence(cache, list, margins);
    tell_policy(cache, list);
}

void expert_cache_guess(ExpertCache *cache, uint32_t distance, const uint16_t *experts, const float *margins,
                        uint32_t count, double seconds) {
    make_list(cache, distance, experts, margins, count, false);
    LookAheadCost *cost = &cache->token.look_ahead[distance - 1];
    if (cost->guesses == 0 || seconds < cost->quickest_guess)
        cost->quickest_guess = seconds;
    cost->guesses++;
}

void expert_cache_foretell(ExpertCache *cache, uint32_t distance, const uint16_t *experts, uint32_t count) {
    if (cache->options.prefetch != PREFETCH_OFF)
        make_list(cache, distance, experts, NULL, count, true);
}

/* A guess that is still being read when its layer routes delays that layer's misses, so in decoding the disk
 * gets no more than it can deliver by then. */
void guesses_set_window(ExpertCache *cache) {
    HintWindow window = {WIDEST_WINDOW, WIDEST_WINDOW};
    if (!cache->prefilling) {
        double worked = clock_seconds() - cache->work_began;
        double in_time =
            cache->layer == BEFORE_FIRST_LAYER ? 0 : governor_bytes_in_time(&cache->governor, worked);
        window = (HintWindow){LEAST_WINDOW, max_u64((uint64_t)fmin(in_time, WIDEST_WINDOW), LEAST_WINDOW)};
    }
    read_queue_set_hint_window(cache->queue, window);
}

static bool is_worth_reading(const ExpertCache *cache, const GuessList *list, const Guess *guess) {
    if (cache->prefilling || list->certain)
        return true;
    if (cache->options.prefetch == PREFETCH_ON)
        return guess->clues.rank < cache->shape.top_k;
    return governor_reads_guess(&cache->governor, guess->confidence);
}

static bool start_from(ExpertCache *cache, GuessList *list) {
    for (; list->next < list->count; list->next++) {
        Guess *guess = &list->guesses[list->next];
        ExpertKey key = cache_key(cache, list->layer, guess->expert);
        /* In a short loop, the current layer may be about to read the same expert. */
        if (cache_has(cache, key) || cache->states[key].needed || !is_worth_reading(cache, list, guess))
            continue;
        if (cache_start_load(cache, key, LOAD_HINT)) {
            cache->states[key].awaited = guess->started = true;
            list->next++;
            return true;
        }
        /* In prefill the guess waits for room in the window. In decoding it would only be refused again. */
        if (cache->prefilling)
            break;
    }
    return false;
}

bool guesses_start_next(ExpertCache *cache) {
    for (uint32_t distance = 1; distance <= MAX_LOOK_AHEAD; distance++)
        if (start_from(cache, list_about(cache, cache->layer + distance, distance)))
            return true;
    return false;
}

static uint64_t bytes_read_so_far(const ExpertCache *cache, ExpertKey key) {
    const Load *load = loader_find(cache->loader, key);
    if (load)
        return load_bytes_issued(load);
    return slots_find(cache->slots, key) ? layout_expert_bytes(cache->layout, key) : 0;
}

static uint64_t bytes_not_landed(const ExpertCache *cache, ExpertKey key) {
    const Load *load = loader_find(cache->loader, key);
    if (!load && cache_has(cache, key))
        return 0;
    return layout_expert_bytes(cache->layout, key) - (load ? load_bytes_landed(load) : 0);
}

static void stop_awaiting(ExpertCache *cache, ExpertKey key) {
    cache->states[key].awaited = false;
    if (cache->states[key].needed)
        return;
    Load *load = loader_find(cache->loader, key);
    if (load)
        load_discard(load);
    cache_end_streaming(cache, key);
    cache_update_pin(cache, key);
}

/* Teaches the confidence model and the governor whether a guess came true, now that its layer has routed. */
static void judge(ExpertCache *cache, const GuessList *list, Guess guess) {
    ExpertKey key = cache_key(cache, list->layer, guess.expert);
    bool right = cache->states[key].needed;
    if (!right)
        cache->states[key].guessed = false;
    if (!cache->prefilling && !list->certain)
        confidence_record(confidence_for(cache, list, &guess), guess.clues, right);
    if (right && !list->certain && list->distance == 1 && guess.clues.rank < cache->shape.top_k)
        cache->token.late_bytes += bytes_not_landed(cache, key);
    if (!guess.started)
        return;
    uint64_t bytes = bytes_read_so_far(cache, key);
    LookAheadCost *cost = &cache->token.look_ahead[list->distance - 1];
    if (!list->certain && right)
        cost->useful_bytes += bytes;
    else if (!list->certain)
        cost->wasted_bytes += bytes;
    if (!right && bytes > 0) {
        cache->counters.wasted_hints++;
        cache->counters.wasted_bytes += bytes;
    }
    stop_awaiting(cache, key);
}

void guesses_resolve(ExpertCache *cache) {
    for (uint32_t distance = 1; distance <= MAX_LOOK_AHEAD; distance++) {
        GuessList *list = list_about(cache, cache->layer, distance);
        for (uint32_t i = 0; i < list->count; i++)
            judge(cache, list, list->guesses[i]);
        list->count = 0;
    }
}

void guesses_drop_all(ExpertCache *cache) {
    for (uint32_t i = 0; i < LISTS; i++) {
        GuessList *list = list_at(cache, i);
        for (const Guess *guess = list->guesses; guess < list->guesses + list->count; guess++) {
            ExpertKey key = cache_key(cache, list->layer, guess->expert);
            cache->states[key].guessed = false;
            if (guess->started)
                stop_awaiting(cache, key);
        }
        list->count = 0;
    }
}
