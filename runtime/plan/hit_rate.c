#include "runtime/plan/hit_rate.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cache/policy/profile.h"
#include "formats/assumed.h"

/* A profile of fewer tokens makes the experts that those happened to use look like the only ones. This is
 * about the length of the shortest trace in the fit. */
#define LEAST_PROFILE_TOKENS 150.0
/* Log-odds are infinite at 0 and 1. The script that makes the fits has the same limit. */
#define LEAST_PROBABILITY 0.001

static HitRate exactly(double rate) {
    return (HitRate){.expected = rate, .low = rate, .high = rate};
}

static double between(double from, double to, double along) {
    return from + along * (to - from);
}

HitRate hit_curve_at(const HitCurve *curve, double share) {
    if (share >= 1)
        return exactly(1);
    size_t next = 0;
    while (next < curve->count && curve->shares[next] <= share)
        next++;
    /* Every curve starts at no hits without a cache, and ends at all hits with every expert cached. */
    double from_share = next > 0 ? curve->shares[next - 1] : 0;
    HitRate from = next > 0 ? curve->rates[next - 1] : exactly(0);
    double to_share = next < curve->count ? curve->shares[next] : 1;
    HitRate to = next < curve->count ? curve->rates[next] : exactly(1);
    double along = (share - from_share) / (to_share - from_share);
    return (HitRate){.expected = between(from.expected, to.expected, along),
                     .low = between(from.low, to.low, along),
                     .high = between(from.high, to.high, along)};
}

static int compare_slots(const void *a, const void *b) {
    uint32_t first = *(const uint32_t *)a;
    uint32_t second = *(const uint32_t *)b;
    if (first == second)
        return 0;
    return first < second ? -1 : 1;
}

static Status curve_from_trace(const offload_model *model, const char *path, HitCurve *curve) {
    uint32_t experts = layout_expert_count(&model->layout);
    uint32_t slots[MOST_CURVE_POINTS];
    for (size_t i = 0; i < CURVE_POINTS; i++)
        slots[i] = (uint32_t)(CURVE_SHARES[i] * experts);
    slots[CURVE_POINTS] = model->gpu_plan.slots;
    slots[CURVE_POINTS + 1] = cached_experts(model);
    qsort(slots, MOST_CURVE_POINTS, sizeof *slots, compare_slots);
    size_t count = 0;
    for (size_t i = 0; i < MOST_CURVE_POINTS; i++) {
        bool repeated = count > 0 && slots[i] == slots[count - 1];
        if (!repeated && slots[i] >= model->layout.shape.top_k && slots[i] < experts)
            slots[count++] = slots[i];
    }
    double hit_rates[MOST_CURVE_POINTS];
    TRY(trace_hit_rates(model, path, slots, count, hit_rates));
    *curve = (HitCurve){.source = "trace", .count = count};
    for (size_t i = 0; i < count; i++) {
        curve->shares[i] = (double)slots[i] / experts;
        curve->rates[i] = exactly(hit_rates[i]);
    }
    return STATUS_OK;
}

static int compare_usage_downwards(const void *a, const void *b) {
    float first = *(const float *)a;
    float second = *(const float *)b;
    if (first == second)
        return 0;
    return first > second ? -1 : 1;
}

/* A profile does not tell its length. But if some experts were never used, the rarest of the others was
 * probably used once. */
static bool profile_is_short(const float *sorted_usage, size_t experts) {
    size_t used = experts;
    while (used > 0 && sorted_usage[used - 1] == 0)
        used--;
    return used == 0 || (used < experts && 1 / sorted_usage[used - 1] < LEAST_PROFILE_TOKENS);
}

/* Finds, for each of CURVE_SHARES, the share of all uses that go to that share of most used experts. */
static void sum_popularity(const float *sorted_usage, size_t experts, double *popularity) {
    double total = 0;
    for (size_t key = 0; key < experts; key++)
        total += sorted_usage[key];
    double sum = 0;
    size_t key = 0;
    for (size_t i = 0; i < CURVE_POINTS; i++) {
        for (; key < (size_t)(CURVE_SHARES[i] * (double)experts); key++)
            sum += sorted_usage[key];
        popularity[i] = sum / total;
    }
}

static bool is_on_this_machine(const ModelSource *source) {
    for (size_t i = 0; i < source->file_count; i++)
        if (source->files[i]->remote)
            return false;
    return true;
}

/* Sets *found if the model has a usage profile that is long enough. Only a model on this machine can. */
static Status read_popularity(const offload_model *model, double *popularity, bool *found) {
    *found = false;
    if (model->options.no_profile || !is_on_this_machine(model->source))
        return STATUS_OK;
    uint64_t fingerprint;
    TRY(source_fingerprint(model->source, &fingerprint));
    Profile *profile;
    TRY(profile_create(model->layout.shape, &profile));
    size_t experts = layout_model_expert_count(&model->layout);
    float *usage = malloc(experts * sizeof *usage);
    Status status = usage ? STATUS_OK : FAIL_NO_MEMORY();
    if (usage && profile_load(profile, fingerprint)) {
        memcpy(usage, profile_usage(profile), experts * sizeof *usage);
        qsort(usage, experts, sizeof *usage, compare_usage_downwards);
        *found = !profile_is_short(usage, experts);
        if (*found)
            sum_popularity(usage, experts, popularity);
        else
            report_note("the model's usage profile has too few tokens to tell its hit rate");
    }
    free(usage);
    profile_destroy(profile);
    return status;
}

static double log_odds(double probability) {
    double bounded = fmin(fmax(probability, LEAST_PROBABILITY), 1 - LEAST_PROBABILITY);
    return log(bounded / (1 - bounded));
}

static double from_log_odds(double odds) {
    return 1 / (1 + exp(-odds));
}

/* Every family that has shared experts spells their tensors in one of these ways. */
static bool has_shared_experts(const ModelSource *source) {
    if (source->config_only)
        return assumed_shared_experts(source);
    for (size_t i = 0; i < source->tensor_count; i++)
        if (strstr(source->tensors[i].name, "_shexp") || strstr(source->tensors[i].name, "shared_expert"))
            return true;
    return false;
}

static HitRate estimate(const HitRateFit *fit, const offload_model *model, double share, double popularity) {
    CacheShape shape = model->layout.shape;
    double odds = fit->constant + fit->share * log_odds(share) +
                  fit->sparsity * log((double)shape.experts / shape.top_k) +
                  fit->popularity * log_odds(popularity);
    if (has_shared_experts(model->source))
        odds += fit->shared_experts;
    return (HitRate){.expected = from_log_odds(odds),
                     .low = from_log_odds(odds - fit->margin),
                     .high = from_log_odds(odds + fit->margin)};
}

static HitRate at_least(HitRate rate, double least) {
    return (HitRate){
        .expected = fmax(rate.expected, least), .low = fmax(rate.low, least), .high = fmax(rate.high, least)};
}

static const MeasuredCurve *find_measured_curve(CacheShape shape) {
    for (const MeasuredCurve *curve = MEASURED_CURVES; curve->model; curve++)
        if (curve->shape.layers == shape.layers && curve->shape.experts == shape.experts &&
            curve->shape.top_k == shape.top_k && shape.loop.repeats == 0)
            return curve;
    return NULL;
}

Status hit_curve_find(const offload_model *model, const char *trace_path, HitCurve *curve) {
    if (trace_path)
        return curve_from_trace(model, trace_path, curve);
    *curve = (HitCurve){0};
    if (model->layout.class_count == 0)
        return STATUS_OK;
    if (model_policy(model) != POLICY_LFU)
        report_note("the hit rate is that of the default policy; give --trace for that of lru");
    double popularity[CURVE_POINTS];
    bool has_profile;
    TRY(read_popularity(model, popularity, &has_profile));
    const MeasuredCurve *measured = find_measured_curve(model->layout.shape);
    curve->source = measured ? "measured" : "shape";
    if (has_profile)
        curve->source = "profile";
    curve->measured_on = measured ? measured->model : NULL;
    curve->count = CURVE_POINTS;
    for (size_t i = 0; i < CURVE_POINTS; i++) {
        double share = CURVE_SHARES[i];
        /* A measured curve is nearer the truth than either fit, even the one that knows the profile. */
        HitRate rate;
        if (measured)
            rate = exactly(measured->hit_rates[i]);
        else if (has_profile)
            rate = estimate(&PROFILE_FIT, model, share, popularity[i]);
        else
            rate = estimate(&SHAPE_FIT, model, share, 0);
        /* A cache that never changed would hit this often, if it held the most used experts or any at all. */
        curve->shares[i] = share;
        curve->rates[i] = at_least(rate, has_profile ? popularity[i] : share);
    }
    return STATUS_OK;
}
