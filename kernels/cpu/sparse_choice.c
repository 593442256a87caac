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
    Buffer chosen;
    const KeyScoring *scoring;
    size_t choices, count;     /* a token makes so many choices of `count` numbers, each with its own heap */
    size_t first_token, parts; /* earlier tokens have no choice to make */
} ChoiceJob;

/* The work on one part of one token's context. It keeps the scores of the page that it last looked at. */
typedef struct {
    const ChoiceJob *job;
    size_t token, page;
    SparseScratch *scratch;
    float totals[KV_PAGE_TOKENS];
} PartScorer;

#define NO_PAGE SIZE_MAX

_Static_assert((int)MAX_CHOOSING_HEADS <= (int)ATTENTION_ROWS, "one step scores all the heads that choose");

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

/* Scores a page's entries, unless that is done. Scores past the newest entry are arbitrary. */
static void score_page(PartScorer *scorer, size_t page) {
    if (page == scorer->page)
        return;
    const KeyScoring *scoring = scorer->job->scoring;
    size_t size = scoring->keys->key_size;
    size_t heads = scoring->queries.columns / size;
    scorer->page = page;
    memset(scorer->totals, 0, sizeof scorer->totals);
    for (size_t first = 0; first < heads; first += ATTENTION_ROWS) {
        AttentionStep step = {.type = scoring->keys->type,
                              .rows = min_u64(ATTENTION_ROWS, heads - first),
                              .key_size = size,
                              .keys = kv_keys(scoring->keys, page, 0),
                              .queries = buffer_row(scoring->queries, scorer->token) + first * size,
                              .scores = scorer->scratch->attention.scores};
        scorer->job->cpu->kernels.score(&step);
        for (size_t r = 0; r < step.rows && !scoring->by_head; r++)
            add_positive(scorer->totals, step.scores[r],
                         scoring->weights.memory ? buffer_row(scoring->weights, scorer->token)[first + r]
                                                 : 1);
    }
}

/* Offers the entries from `first` to before `end`. */
static void offer_entries(PartScorer *scorer, size_t first, size_t end) {
    while (first < end) {
        size_t page = first / KV_PAGE_TOKENS;
        score_page(scorer, page);
        for (size_t stop = min_u64(end, (page + 1) * KV_PAGE_TOKENS); first < stop; first++)
            offer(scorer->scratch->best, scorer->job->count,
                  rank_of(scorer->totals[first % KV_PAGE_TOKENS], first));
    }
}

/* Returns the highest of `highest` and the scores, or NaN if any score is not finite. A NaN stays one. */
static float raise_highest(float highest, const float *scores, size_t count) {
    bool finite = true;
    for (size_t i = 0; i < count; i++) {
        finite &= fabsf(scores[i]) < INFINITY;
        highest = scores[i] > highest ? scores[i] : highest;
    }
    return finite ? highest : NAN;
}

/* Offers a block to each of the token's choices. */
static void offer_block(PartScorer *scorer, size_t block) {
    const ChoiceJob *job = scorer->job;
    size_t end = (block + 1) * job->scoring->block;
    float highest[MAX_CHOOSING_HEADS];
    for (size_t i = 0; i < job->choices; i++)
        highest[i] = -INFINITY;
    for (size_t first = block * job->scoring->block; first < end;) {
        size_t start = first % KV_PAGE_TOKENS;
        size_t count = min_u64(end - first, KV_PAGE_TOKENS - start);
        score_page(scorer, first / KV_PAGE_TOKENS);
        for (size_t i = 0; i < job->choices; i++) {
            const float *scores =
                job->scoring->by_head ? scorer->scratch->attention.scores[i] : scorer->totals;
            highest[i] = raise_highest(highest[i], scores + start, count);
        }
        first += count;
    }
    for (size_t i = 0; i < job->choices; i++)
        offer(scorer->scratch->best + i * job->count, job->count, rank_of(highest[i], block));
}

/* Offers the entries of one part of the token's candidates. The newest block belongs to the last part. */
static void offer_candidates(PartScorer *scorer, size_t visible, size_t part) {
    const ChoiceJob *job = scorer->job;
    const float *candidates = buffer_row(job->scoring->candidates, scorer->token);
    size_t count = job->scoring->candidates.columns;
    size_t size = job->scoring->candidate_block;
    size_t blocks = earlier_blocks(visible, size);
    for (size_t i = count * part / job->parts; i < count * (part + 1) / job->parts; i++) {
        if (candidates[i] >= 0 && candidates[i] < (float)blocks)
            offer_entries(scorer, (size_t)candidates[i] * size, ((size_t)candidates[i] + 1) * size);
        else
            offer(scorer->scratch->best, job->count, DAMAGED_RANK);
    }
    if (part + 1 == job->parts)
        offer_entries(scorer, blocks * size, visible);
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

static void write_choices(const ChoiceJob *job, size_t token, Rank *heaps) {
    for (size_t i = 0; i < job->choices; i++)
        write_choice(buffer_row(job->chosen, token) + i * job->count, heaps + i * job->count, job->count);
}

static uint8_t *part_winners(const ChoiceJob *job, size_t piece) {
    return (uint8_t *)job->cpu->partials + piece * job->chosen.columns * sizeof(Rank);
}

static void choose_in_part(const void *context, size_t piece, uint32_t thread) {
    const ChoiceJob *job = context;
    const KeyScoring *scoring = job->scoring;
    PartScorer scorer = {.job = job,
                         .token = job->first_token + piece / job->parts,
                         .page = NO_PAGE,
                         .scratch = &job->cpu->scratch[thread].sparse};
    Rank *heaps = scorer.scratch->best;
    size_t part = piece % job->parts;
    size_t range = choice_range(scoring, scorer.token);
    size_t first = range * part / job->parts;
    size_t end = range * (part + 1) / job->parts;
    for (size_t i = 0; i < job->chosen.columns; i++)
        heaps[i] = NO_RANK;
    if (scoring->block) {
        for (size_t block = first; block < end; block++)
            offer_block(&scorer, block);
    } else if (scoring->candidates.memory &&
               earlier_blocks(range, scoring->candidate_block) > scoring->candidates.columns) {
        offer_candidates(&scorer, range, part);
    } else {
        offer_entries(&scorer, first, end);
    }
    if (job->parts == 1)
        write_choices(job, scorer.token, heaps);
    else
        memcpy(part_winners(job, piece), heaps, job->chosen.columns * sizeof(Rank));
}

static void choose_among_parts(const void *context, size_t piece, uint32_t thread) {
    const ChoiceJob *job = context;
    Rank *heaps = job->cpu->scratch[thread].sparse.best;
    size_t columns = job->chosen.columns;
    const uint8_t *winners = part_winners(job, piece * job->parts);
    memcpy(heaps, winners, columns * sizeof *heaps);
    for (size_t part = 1; part < job->parts; part++) {
        for (size_t start = 0; start < columns; start += job->count) {
            for (size_t i = start; i < start + job->count; i++) {
                Rank rank;
                memcpy(&rank, winners + (part * columns + i) * sizeof rank, sizeof rank);
                offer(heaps + start, job->count, rank);
            }
        }
    }
    write_choices(job, job->first_token + piece, heaps);
}

void cpu_choose(Device *device, Buffer chosen, const KeyScoring *scoring) {
    ChoiceJob job = {.cpu = cpu_of(device),
                     .chosen = chosen,
                     .scoring = scoring,
                     .choices = choices_per_token(scoring),
                     .count = chosen.columns / choices_per_token(scoring)};
    while (job.first_token < chosen.rows && choice_range(scoring, job.first_token) <= job.count)
        job.first_token++;
    size_t tokens = chosen.rows - job.first_token;
    if (tokens == 0)
        return;
    size_t pages = visible_entries(scoring->position + job.first_token, scoring->ratio) / KV_PAGE_TOKENS;
    size_t room = sizeof job.cpu->partials / (chosen.columns * sizeof(Rank));
    job.parts = max_u64(1, min_u64(min_u64(ENOUGH_PIECES, room) / tokens, pages / MIN_PART_PAGES));
    cpu_run(job.cpu, choose_in_part, &job, tokens * job.parts);
    if (job.parts > 1)
        cpu_run(job.cpu, choose_among_parts, &job, tokens);
}
