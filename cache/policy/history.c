#include "cache/policy/history.h"

#include <string.h>

/* A key's bits are ordered so that one shift of a vector yields those of WORDS consecutive places. */
typedef uint16_t Words __attribute__((vector_size(32), aligned(32)));
enum { WORDS = 16, WORD_BITS = 16, GROUP = WORDS * WORD_BITS, ROW_WORDS = HISTORY_TOKENS / WORD_BITS };

/* Earlier layers and tokens fade by these shifts. With weights that average under 30 on so many ranks,
 * likeness stays under 2^14 and the lead-up under 2^15. */
enum { LAYER_FADE = 5, TOKEN_FADE = 1, MOST_RANKS = 16 };

/* The weights below are among the parameters that were chosen on the traces named in docs/guide/hit-rates.md.
 *
 * To share a rare expert says more than to share a common one. Its rarity is LEAST_RARITY, plus
 * RARITY_PER_OCTAVE for each halving of its usage. The usage is first mapped onto the range from LEAST_USAGE
 * to 1, to bound that. */
static const float LEAST_RARITY = 2;
static const float RARITY_PER_OCTAVE = 4;
static const float LEAST_USAGE = 0.01f;
static const float USAGE_RANGE = 0.99f;
/* To share a favoured expert also says more. The weight falls by RANK_WEIGHT_FALL over the ranks. */
static const float FIRST_RANK_WEIGHT = 1.4f;
static const float RANK_WEIGHT_FALL = 0.8f;
/* How much the lead-up counts beside the token's own likeness. */
static const float LEAD_UP_WEIGHT = 0.7f;

void history_lay_out(History *history, CacheShape shape, BumpAllocator *allocator) {
    history->shape = shape;
    history->routes =
        bump_allocate(allocator, (size_t)shape.layers * HISTORY_TOKENS * shape.top_k, sizeof(uint16_t));
    history->users =
        bump_allocate(allocator, (size_t)shape.layers * shape.experts * ROW_WORDS, sizeof(uint16_t));
    history->counts = bump_allocate(allocator, divide_up(shape.experts, LANES), sizeof(LaneBits));
    for (int token = 0; token < MOST_MATCHED; token++)
        history->likeness[token].places = bump_allocate(allocator, HISTORY_TOKENS, sizeof(uint16_t));
    history->lead_up.places = bump_allocate(allocator, HISTORY_TOKENS, sizeof(uint16_t));
    history->finished_lead_up.places = bump_allocate(allocator, HISTORY_TOKENS, sizeof(uint16_t));
}

static uint16_t *routes_of(const History *history, uint64_t token) {
    size_t index = (size_t)history->layer * HISTORY_TOKENS + token % HISTORY_TOKENS;
    return history->routes + index * history->shape.top_k;
}

static uint16_t *users_of(const History *history, uint16_t expert) {
    return history->users + ((size_t)history->layer * history->shape.experts + expert) * ROW_WORDS;
}

static uint32_t places_in_use(const History *history) {
    return (uint32_t)min_u64(round_up(history->added, GROUP), HISTORY_TOKENS);
}

static void clear_likeness(Likeness *likeness) {
    if (likeness->own)
        memset(likeness->places, 0, HISTORY_TOKENS * sizeof *likeness->places);
    likeness->own = 0;
}

static void copy_likeness(Likeness *to, const Likeness *from) {
    memcpy(to->places, from->places, HISTORY_TOKENS * sizeof *to->places);
    to->own = from->own;
}

void history_start_layer(History *history, uint32_t layer) {
    history->layer = layer;
    history->added = history->finished;
    history->matched = 0;
    copy_likeness(&history->lead_up, &history->finished_lead_up);
}

static void store(History *history, const uint16_t *routes) {
    uint32_t place = history->added % HISTORY_TOKENS;
    uint32_t word = place / GROUP * WORDS + place % WORDS;
    uint32_t bit = 1u << (place % GROUP / WORDS);
    uint16_t *stored = routes_of(history, history->added);
    history->added++;
    for (uint32_t rank = 0; rank < history->shape.top_k; rank++)
        users_of(history, stored[rank])[word] &= ~bit;
    for (uint32_t rank = 0; rank < history->shape.top_k; rank++) {
        users_of(history, routes[rank])[word] |= bit;
        stored[rank] = routes[rank];
    }
}

void history_skip(History *history, const uint16_t *routes) {
    clear_likeness(&history->lead_up);
    store(history, routes);
}

/* The token last matched becomes part of the lead-up, in which every place moves on by one. */
INLINED void extend_lead_up(History *history) {
    const Likeness *last = &history->likeness[history->matched - 1];
    uint16_t *places = history->lead_up.places;
    for (uint32_t i = 0; i < HISTORY_TOKENS / WORDS; i++)
        ((Words *)places)[i] = ((const Words *)last->places)[i] + (((Words *)places)[i] >> TOKEN_FADE);
    uint16_t wrapped = places[HISTORY_TOKENS - 1];
    memmove(places + 1, places, (HISTORY_TOKENS - 1) * sizeof *places);
    places[0] = wrapped;
    history->lead_up.own = last->own + (history->lead_up.own >> TOKEN_FADE);
}

/* Fades the token's likeness to every place, and adds a weight for each expert that the two share in this
 * layer. */
INLINED void compare(const History *history, const uint16_t *routes, const float *usage, Likeness *likeness) {
    uint32_t ranks = (uint32_t)min_u64(history->shape.top_k, MOST_RANKS);
    const Words *rows[MOST_RANKS];
    Words weights[MOST_RANKS];
    likeness->own -= likeness->own >> LAYER_FADE;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        float octaves = lanes_log2(lanes_of(usage[routes[rank]] * USAGE_RANGE + LEAST_USAGE))[0];
        float rarity = LEAST_RARITY - RARITY_PER_OCTAVE * octaves;
        uint16_t weight =
            (uint16_t)(rarity * (FIRST_RANK_WEIGHT - RANK_WEIGHT_FALL * (float)rank / (float)ranks));
        rows[rank] = (const Words *)users_of(history, routes[rank]);
        weights[rank] = (Words){0} + weight;
        likeness->own += weight;
    }
    enum { AT_ONCE = 8 }; /* sums that fit in registers */
    Words *places = (Words *)likeness->places;
    for (uint32_t group = 0, groups = places_in_use(history) / GROUP; group < groups; group++) {
        for (int first = 0; first < WORD_BITS; first += AT_ONCE, places += AT_ONCE) {
            Words sums[AT_ONCE];
            UNROLLED
            for (int bit = 0; bit < AT_ONCE; bit++)
                sums[bit] = places[bit] - (places[bit] >> LAYER_FADE);
            for (uint32_t rank = 0; rank < ranks; rank++) {
                Words bits = rows[rank][group] >> first;
                UNROLLED
                for (int bit = 0; bit < AT_ONCE; bit++)
                    sums[bit] += (bits >> bit & 1) * weights[rank];
            }
            UNROLLED
            for (int bit = 0; bit < AT_ONCE; bit++)
                places[bit] = sums[bit];
        }
    }
}

/* Takes the best place of each remainder modulo NEIGHBOURS, which is nearly as good as the best overall
 * and needs no sorting. */
INLINED void find_neighbours(History *history, Likeness *likeness) {
    float lead_up_share = LEAD_UP_WEIGHT * (float)likeness->own / (float)(history->lead_up.own + 1);
    uint16_t share = lead_up_share < 1 ? (uint16_t)(lead_up_share * UINT16_MAX) : UINT16_MAX;
    uint32_t current = (history->added - 1) % HISTORY_TOKENS;
    likeness->places[current] = history->lead_up.places[current] = 0;
    uint16_t best[NEIGHBOURS] = {0};
    uint16_t rows[NEIGHBOURS] = {0};
    uint16_t top = 0;
    for (uint32_t row = 0, end = places_in_use(history); row < end; row += NEIGHBOURS) {
        const uint16_t *own = likeness->places + row;
        const uint16_t *before = history->lead_up.places + row;
        for (int i = 0; i < NEIGHBOURS; i++) {
            uint16_t total = own[i] + (uint16_t)((uint32_t)before[i] * share >> 16);
            rows[i] = total > best[i] ? (uint16_t)row : rows[i];
            best[i] = total > best[i] ? total : best[i];
        }
    }
    for (int i = 0; i < NEIGHBOURS; i++)
        top = best[i] > top ? best[i] : top;
    for (uint32_t i = 0; i < NEIGHBOURS; i++) {
        history->ages[i] = best[i] ? (current - rows[i] - i) % HISTORY_TOKENS : 0;
        __builtin_prefetch(routes_of(history, rows[i] + i + 1));
        __builtin_prefetch(routes_of(history, rows[i] + i + 4));
        ((float *)history->octaves)[i] = (float)(best[i] + 1) / (float)(top + 1);
    }
    for (int block = 0; block < NEIGHBOURS / LANES; block++)
        history->octaves[block] = lanes_log2(history->octaves[block]);
}

WIDE void history_match(History *history, const uint16_t *routes, const float *usage) {
    for (uint32_t rank = 0; rank < history->shape.top_k; rank++)
        prefetch_bytes(users_of(history, routes[rank]), ROW_WORDS * sizeof(uint16_t));
    if (history->matched)
        extend_lead_up(history);
    Likeness *likeness = &history->likeness[history->matched];
    history->matched++;
    if (history->layer == 0)
        clear_likeness(likeness);
    store(history, routes);
    compare(history, routes, usage, likeness);
    find_neighbours(history, likeness);
}

void history_finish_chunk(History *history) {
    extend_lead_up(history);
    copy_likeness(&history->finished_lead_up, &history->lead_up);
    history->finished = history->added;
}

/* Votes are counted in integers, which add up in memory much faster than floats do. */
WIDE void history_vote(const History *history, VoteQuery query, Lanes *votes) {
    /* A neighbour with less than 2% of the best one's weight is skipped, to save time. */
    enum { FULL_WEIGHT = 1 << 16, NEGLIGIBLE = FULL_WEIGHT / 50 };
    uint32_t top_k = history->shape.top_k;
    uint32_t blocks = (uint32_t)divide_up(history->shape.experts, LANES);
    LaneBits weights[NEIGHBOURS / LANES];
    for (int block = 0; block < NEIGHBOURS / LANES; block++) {
        Lanes weight = lanes_exp2(history->octaves[block] * query.power) * (float)FULL_WEIGHT;
        weights[block] = __builtin_convertvector(weight, LaneBits);
    }
    LaneBits *counts = history->counts;
    memset(counts, 0, blocks * sizeof *counts);
    const uint16_t *ring = routes_of(history, 0);
    uint32_t current = (history->added - 1) % HISTORY_TOKENS;
    int32_t total = NEGLIGIBLE;
    for (uint32_t after = query.first; after <= query.last; after++) {
        for (uint32_t i = 0; i < NEIGHBOURS; i++) {
            int32_t weight = ((const int32_t *)weights)[i];
            if (weight < NEGLIGIBLE || after > history->ages[i])
                continue;
            const uint16_t *routes =
                ring + (size_t)((current - history->ages[i] + after) % HISTORY_TOKENS) * top_k;
#pragma GCC unroll 4
            for (uint32_t rank = 0; rank < top_k; rank++)
                ((int32_t *)counts)[routes[rank]] += weight;
            total += weight;
        }
    }
    for (uint32_t block = 0; block < blocks; block++)
        votes[block] = __builtin_convertvector(counts[block], Lanes) * (1 / (float)total);
}
