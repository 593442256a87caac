/* Chooses the entries that each token will attend to. Scores are computed a page at a time and only the best
 * so far are kept, in a min-heap, so memory does not grow with the context.
 *
 * With few tokens, as in decoding, the context is cut into parts for the threads, and the best of all the
 * parts' choices are taken. No two entries tie, so the cut cannot change the result. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/kv.h"
#include "kernels/cpu/sparse.h"

/* The context is split until there are about ENOUGH_PIECES pieces of work, but into parts of no fewer than
 * MIN_PART_PAGES pages, since every part's choices must be merged. */
enum { ENOUGH_PIECES = 32, MIN_PART_PAGES = 8 };

/* An entry's score (high half) and inverted number (low half), so that a better entry is a larger integer. */
typedef uint64_t Rank;

/* NO_RANK marks an empty place in the heap, and loses to every entry. DAMAGED_RANK stands for a score that is
 * not finite, and beats every entry so that it reaches the result. */
#define NO_RANK ((Rank)0)
#define DAMAGED_RANK UINT64_MAX

static Rank rank_of(float score, uint32_t entry) {
    uint32_t bits;
    if (!isfinite(score))
        return DAMAGED_RANK;
    score += 0; /* turns -0 into 0 */
    memcpy(&bits, &score, sizeof bits);
    /* This maps floats to unsigned integers of the same order. */
    uint32_t ordered = bits >> 31 ? ~bits : bits | 1u << 31;
    return (Rank)ordered << 32 | ~entry;
}

/* Replaces the root of a min-heap with `rank`, and sifts it down. */
static void replace_least(Rank *heap, size_t count, Rank rank) {
    size_t at = 0;
    for (size_t child = 1; child < count; at = child, child = 2 * at + 1) {
        /* This comparison is unpredictable, so it is written as a selection and not as a branch. */
        bool right_is_less = child + 1 < count && heap[child + 1] < heap[child];
        child += right_is_less ? 1 : 0;
        if (heap[child] >= rank)
            break;
        heap[at] = heap[child];
    }
    heap[at] = rank;
}

static void offer(Rank *heap, size_t count, Rank rank) {
    if (rank > heap[0])
        replace_least(heap, count, rank);
}

typedef struct {
    Cpu *cpu;
    Buffer chosen, queries, weights;
    const KvCache *keys;
    uint32_t position, ratio;
    size_t first_token, parts; /* earlier tokens have no choice to make */
} ChoiceJob;

/* totals += weight * max(0, scores), which keeps a NaN. Every processor has vectors of this width, and
 * compilers leave the plain loop with a branch that no predictor can learn. */
static void add_positive(float totals[KV_PAGE_TOKENS], const float scores[KV_PAGE_TOKENS], float weight) {
    typedef float Four __attribute__((vector_size(16)));
    typedef int32_t FourMasks __attribute__((vector_size(16)));
    for (size_t i = 0; i < KV_PAGE_TOKENS; i += 4) {
        Four score;
        Four total;
        memcpy(&score, scores + i, sizeof score);
        memcpy(&total, totals + i, sizeof total);
        total += weight * (Four)((FourMasks)score & ~(score < 0));
        memcpy(totals + i, &total, sizeof total);
    }
}

/* Scores a page's entries for one token. Scores past the newest entry are arbitrary. */
static void score_page(const ChoiceJob *job, size_t token, size_t page, AttentionScratch *scratch,
                       float totals[KV_PAGE_TOKENS]) {
    size_t size = job->keys->key_size;
    size_t heads = job->queries.columns / size;
    memset(totals, 0, KV_PAGE_TOKENS * sizeof *totals);
    for (size_t first = 0; first < heads; first += ATTENTION_ROWS) {
        AttentionStep step = {.type = job->keys->type,
                              .rows = min_u64(ATTENTION_ROWS, heads - first),
                              .key_size = size,
                              .keys = kv_keys(job->keys, page, 0),
                              .queries = buffer_row(job->queries, token) + first * size,
                              .scores = scratch->scores};
        job->cpu->kernels.score(&step);
        for (size_t r = 0; r < step.rows; r++)
            add_positive(totals, step.scores[r],
                         job->weights.memory ? buffer_row(job->weights, token)[first + r] : 1);
    }
}

/* Writes the numbers of the heap's entries in ascending order. The heap is overwritten. */
static void write_choice(float *chosen, Rank *heap, size_t count) {
    bool damaged = false;
    for (size_t i = 0; i < count; i++) {
        if (heap[i] == DAMAGED_RANK)
            damaged = true;
        chosen[i] = (float)~(uint32_t)heap[i];
    }
    /* A heap sort of the numbers. Each goes in plus one, so that it beats the zeros that it replaces. */
    memset(heap, 0, count * sizeof *heap);
    for (size_t i = 0; i < count; i++)
        replace_least(heap, count, (Rank)chosen[i] + 1);
    for (size_t i = 0; i < count; i++) {
        chosen[i] = (float)(heap[0] - 1);
        replace_least(heap, count - i - 1, heap[count - i - 1]);
    }
    if (damaged)
        chosen[0] = NAN;
}

static uint8_t *part_winners(const ChoiceJob *job, size_t piece) {
    return (uint8_t *)job->cpu->partials + piece * job->chosen.columns * sizeof(Rank);
}

static void choose_in_part(const void *context, size_t piece, uint32_t thread) {
    const ChoiceJob *job = context;
    SparseScratch *scratch = &job->cpu->scratch[thread].sparse;
    size_t token = job->first_token + piece / job->parts;
    size_t part = piece % job->parts;
    size_t visible = visible_entries(job->position + token, job->ratio);
    size_t count = job->chosen.columns;
    size_t pages = divide_up(visible, KV_PAGE_TOKENS);
    for (size_t i = 0; i < count; i++)
        scratch->best[i] = NO_RANK;
    for (size_t page = pages * part / job->parts; page < pages * (part + 1) / job->parts; page++) {
        size_t first = page * KV_PAGE_TOKENS;
        size_t seen = min_u64(KV_PAGE_TOKENS, visible - first);
        float totals[KV_PAGE_TOKENS];
        score_page(job, token, page, &scratch->attention, totals);
        for (size_t i = 0; i < seen; i++)
            offer(scratch->best, count, rank_of(totals[i], first + i));
    }
    if (job->parts == 1)
        write_choice(buffer_row(job->chosen, token), scratch->best, count);
    else
        memcpy(part_winners(job, piece), scratch->best, count * sizeof(Rank));
}

static void choose_among_parts(const void *context, size_t piece, uint32_t thread) {
    const ChoiceJob *job = context;
    Rank *best = job->cpu->scratch[thread].sparse.best;
    size_t count = job->chosen.columns;
    const uint8_t *winners = part_winners(job, piece * job->parts);
    memcpy(best, winners, count * sizeof *best);
    for (size_t i = count; i < count * job->parts; i++) {
        Rank rank;
        memcpy(&rank, winners + i * sizeof rank, sizeof rank);
        offer(best, count, rank);
    }
    write_choice(buffer_row(job->chosen, job->first_token + piece), best, count);
}

void cpu_choose(Device *device, Buffer chosen, Buffer queries, Buffer weights, const KvCache *keys,
                uint32_t position, uint32_t ratio) {
    ChoiceJob job = {.cpu = cpu_of(device),
                     .chosen = chosen,
                     .queries = queries,
                     .weights = weights,
                     .keys = keys,
                     .position = position,
                     .ratio = ratio,
                     .parts = 1};
    while (job.first_token < chosen.rows &&
           visible_entries(position + job.first_token, ratio) <= chosen.columns)
        job.first_token++;
    size_t tokens = chosen.rows - job.first_token;
    if (tokens == 0)
        return;
    size_t pages = visible_entries(position + job.first_token, ratio) / KV_PAGE_TOKENS;
    size_t room = sizeof job.cpu->partials / (chosen.columns * sizeof(Rank));
    job.parts = max_u64(1, min_u64(min_u64(ENOUGH_PIECES, room) / tokens, pages / MIN_PART_PAGES));
    cpu_run(job.cpu, choose_in_part, &job, tokens * job.parts);
    if (job.parts > 1)
        cpu_run(job.cpu, choose_among_parts, &job, tokens);
}
