#include "runtime/sampling/sampler.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "runtime/model.h"
#include "runtime/sampling/constraint.h"

enum { MAX_PENALTY_WINDOW = 1 << 20 };

/* A token whose logit is this far below the best, at a temperature of 1, is about 1e-13 times as likely. */
#define NEGLIGIBLE_LOGIT_GAP 30

typedef struct {
    float logit;
    int32_t token;
} Candidate;

struct offload_sampler {
    offload_sampling settings;
    const Generation *generation;
    uint32_t vocab_size;
    uint64_t random_state;
    float *logits; /* after the penalties */
    Candidate *candidates;
    int32_t *recent;  /* a ring of penalty_window tokens */
    uint32_t *counts; /* of each token in the ring */
    uint64_t accepted;
    Constraint *constraint; /* or NULL */
};

static Status check_settings(const offload_sampling *settings) {
    if (!(settings->temperature >= 0 && settings->temperature < INFINITY))
        return FAIL(STATUS_INVALID, "the temperature must be 0 or more, not %g", settings->temperature);
    if (!(settings->top_p >= 0 && settings->top_p <= 1 && settings->min_p >= 0 && settings->min_p <= 1))
        return FAIL(STATUS_INVALID, "top-p and min-p must be from 0 to 1, not %g and %g", settings->top_p,
                    settings->min_p);
    if (!(settings->repeat_penalty > 0) ||
        !isfinite(settings->repeat_penalty + settings->presence_penalty + settings->frequency_penalty))
        return FAIL(STATUS_INVALID, "penalties must be finite, and the repeat penalty above 0");
    if (settings->penalty_window > MAX_PENALTY_WINDOW)
        return FAIL(STATUS_INVALID, "the penalty window is at most %d tokens", MAX_PENALTY_WINDOW);
    return STATUS_OK;
}

size_t sampler_bytes(uint32_t vocab_size) {
    return vocab_size * (sizeof(float) + sizeof(Candidate) + sizeof(uint32_t));
}

Status sampler_create(uint32_t vocab_size, const Generation *generation, const offload_sampling *settings,
                      offload_sampler **out) {
    TRY(check_settings(settings));
    offload_sampler *sampler = malloc(sizeof *sampler);
    if (!sampler)
        return FAIL_NO_MEMORY();
    *sampler = (offload_sampler){.settings = *settings,
                                 .generation = generation,
                                 .vocab_size = vocab_size,
                                 .random_state = settings->seed,
                                 .logits = calloc(vocab_size, sizeof(float)),
                                 .candidates = calloc(vocab_size, sizeof(Candidate)),
                                 .recent = calloc(settings->penalty_window + 1, sizeof(int32_t)),
                                 .counts = calloc(vocab_size, sizeof(uint32_t))};
    if (!sampler->logits || !sampler->candidates || !sampler->recent || !sampler->counts) {
        offload_sampler_destroy(sampler);
        return FAIL_NO_MEMORY();
    }
    *out = sampler;
    return STATUS_OK;
}

offload_status offload_model_get_sampling(const offload_model *model, offload_sampling *sampling) {
    offload_sampling ours = model->generation.sampling;
    if (getrandom(&ours.seed, sizeof ours.seed, GRND_NONBLOCK) != sizeof ours.seed)
        ours.seed = (uint64_t)(clock_seconds() * 1e9);
    return public_status(struct_export(sampling, &ours, sizeof ours, "offload_sampling"));
}

offload_status offload_sampler_create(const offload_model *model, const offload_sampling *sampling,
                                      offload_sampler **sampler) {
    offload_sampling ours;
    *sampler = NULL;
    Status status = struct_import(&ours, sizeof ours, sampling, "offload_sampling");
    if (status == STATUS_OK)
        status = sampler_create(model->network->vocab_size, &model->generation, &ours, sampler);
    return public_status(status);
}

void offload_sampler_destroy(offload_sampler *sampler) {
    if (!sampler)
        return;
    free(sampler->logits);
    free(sampler->candidates);
    free(sampler->recent);
    free(sampler->counts);
    constraint_destroy(sampler->constraint);
    free(sampler);
}

offload_status offload_sampler_constrain(offload_sampler *sampler, const offload_turn *turn,
                                         uint32_t max_tokens) {
    constraint_destroy(sampler->constraint);
    return public_status(constraint_create(turn, max_tokens, &sampler->constraint));
}

void offload_sampler_accept(offload_sampler *sampler, int32_t token) {
    uint32_t window = sampler->settings.penalty_window;
    if (window == 0 || token < 0 || (uint32_t)token >= sampler->vocab_size)
        return;
    int32_t *place = &sampler->recent[sampler->accepted % window];
    if (sampler->accepted >= window)
        sampler->counts[*place]--;
    sampler->accepted++;
    *place = token;
    sampler->counts[token]++;
}

static void apply_penalties(offload_sampler *sampler) {
    const offload_sampling *settings = &sampler->settings;
    if (settings->repeat_penalty == 1 && settings->frequency_penalty == 0 && settings->presence_penalty == 0)
        return;
    for (uint32_t token = 0; token < sampler->vocab_size; token++) {
        if (sampler->counts[token] == 0)
            continue;
        float logit = sampler->logits[token];
        logit = logit > 0 ? logit / settings->repeat_penalty : logit * settings->repeat_penalty;
        sampler->logits[token] =
            logit - (float)sampler->counts[token] * settings->frequency_penalty - settings->presence_penalty;
    }
}

static void adjust_logits(offload_sampler *sampler) {
    const offload_sampling *settings = &sampler->settings;
    apply_penalties(sampler);
    /* A grammar decides for itself when the text ends. */
    if (sampler->constraint && constraint_apply(sampler->constraint, sampler->logits, sampler->vocab_size))
        return;
    for (uint32_t i = 0; settings->ignore_end && i < sampler->generation->end_count; i++)
        sampler->logits[sampler->generation->ends[i]] = -INFINITY;
}

static bool ranks_below(Candidate a, Candidate b) {
    return a.logit < b.logit || (a.logit == b.logit && a.token > b.token);
}

/* Moves the candidate at `at` down to its place in a heap whose root ranks lowest. */
static void sift_down(Candidate *heap, uint32_t count, uint32_t at) {
    Candidate moving = heap[at];
    while (2 * at + 1 < count) {
        uint32_t child = 2 * at + 1;
        if (child + 1 < count && ranks_below(heap[child + 1], heap[child]))
            child++;
        if (!ranks_below(heap[child], moving))
            break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = moving;
}

/* Fills sampler->candidates with the best `limit` tokens whose logit is at least `floor`, best first, and
 * returns their number. It keeps the best so far in a heap, and then sorts the heap. */
static uint32_t rank_candidates(offload_sampler *sampler, uint32_t limit, float floor) {
    Candidate *heap = sampler->candidates;
    uint32_t count = 0;
    uint32_t token = 0;
    for (; token < sampler->vocab_size && count < limit; token++)
        if (!(sampler->logits[token] < floor))
            heap[count++] = (Candidate){sampler->logits[token], (int32_t)token};
    for (uint32_t i = count / 2; i-- > 0;)
        sift_down(heap, count, i);
    for (; token < sampler->vocab_size; token++)
        if (sampler->logits[token] > heap[0].logit) {
            heap[0] = (Candidate){sampler->logits[token], (int32_t)token};
            sift_down(heap, count, 0);
        }
    for (uint32_t end = count; end > 1; end--) {
        Candidate lowest = heap[0];
        heap[0] = heap[end - 1];
        sift_down(heap, end - 1, 0);
        heap[end - 1] = lowest;
    }
    return count;
}

/* Ranks the candidates, and returns how many of the first ones pass top-k, top-p and min-p. */
static uint32_t filter_candidates(offload_sampler *sampler, float best) {
    const offload_sampling *settings = &sampler->settings;
    float floor = best + logf(settings->min_p);
    bool limited = settings->top_k > 0 && settings->top_k < sampler->vocab_size;
    /* Without top-k, tokens too unlikely ever to be drawn are not worth sorting. */
    float negligible = best - NEGLIGIBLE_LOGIT_GAP * fmaxf(settings->temperature, 1);
    uint32_t count = limited ? rank_candidates(sampler, settings->top_k, -INFINITY)
                             : rank_candidates(sampler, sampler->vocab_size, fmaxf(floor, negligible));
    double total = 0;
    double kept = 0;
    for (uint32_t i = 0; settings->top_p < 1 && i < (limited ? count : sampler->vocab_size); i++)
        total += expf((limited ? sampler->candidates[i].logit : sampler->logits[i]) - best);
    for (uint32_t i = 1; i < count; i++) {
        kept += expf(sampler->candidates[i - 1].logit - best);
        if (sampler->candidates[i].logit < floor || (settings->top_p < 1 && kept >= settings->top_p * total))
            return i;
    }
    return count;
}

/* Returns a random number from 0 up to 1. The generator is SplitMix64. */
static double next_uniform(uint64_t *state) {
    *state += 0x9E3779B97F4A7C15u;
    uint64_t bits = *state;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
    return (double)((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

static int32_t draw(offload_sampler *sampler, float best) {
    uint32_t count = filter_candidates(sampler, best);
    const Candidate *candidates = sampler->candidates;
    double total = 0;
    for (uint32_t i = 0; i < count; i++)
        total += expf((candidates[i].logit - best) / sampler->settings.temperature);
    double left = next_uniform(&sampler->random_state) * total;
    for (uint32_t i = 0; i < count; i++) {
        left -= expf((candidates[i].logit - best) / sampler->settings.temperature);
        if (left < 0)
            return candidates[i].token;
    }
    return candidates[0].token;
}

int32_t sampler_sample_biased(offload_sampler *sampler, const float *logits, const offload_logit_bias *biases,
                              size_t bias_count) {
    memcpy(sampler->logits, logits, sampler->vocab_size * sizeof *logits);
    for (size_t i = 0; i < bias_count; i++)
        sampler->logits[biases[i].token] += biases[i].value;
    adjust_logits(sampler);
    rank_candidates(sampler, 1, -INFINITY);
    Candidate best = sampler->candidates[0];
    int32_t token = sampler->settings.temperature > 0 ? draw(sampler, best.logit) : best.token;
    offload_sampler_accept(sampler, token);
    if (sampler->constraint)
        constraint_accept(sampler->constraint, token);
    return token;
}

int32_t offload_sampler_sample(offload_sampler *sampler, const float *logits) {
    return sampler_sample_biased(sampler, logits, NULL, 0);
}

uint32_t sampler_forced_tokens(const offload_sampler *sampler, int32_t *tokens, uint32_t capacity) {
    if (!sampler->constraint)
        return 0;
    size_t count = constraint_forced_tokens(sampler->constraint, tokens, capacity);
    /* A tokenizer may have more tokens than the model has rows. */
    uint32_t known = 0;
    while (known < count && (uint32_t)tokens[known] < sampler->vocab_size)
        known++;
    return known;
}
