#include "runtime/layers/moe.h"

#include <stdio.h>
#include <string.h>

#include "runtime/layers/expert_run.h"
#include "runtime/layers/linear.h"

enum {
    RUNNERS_UP = MAX_GUESSES - MAX_TOP_K, /* experts ranked beyond the chosen ones, for the cache's sake */
    GUESSING_TOKENS = 64,                 /* of a chunk: its last ones stand for all */
    LEAST_VOTES = 2,
};

typedef struct Moe {
    Layer layer;
    MoeSpec spec;
    Linear router;
    Experts experts;
    const CacheShape *shape;
    uint32_t index;  /* among the MoE layers */
    int model_layer; /* for messages */
    const struct Moe *next;
} Moe;

/* What lives from a layer's begin to its finish. */
typedef struct {
    Operand input;
    Buffer logits;
    float *host_logits;
    uint16_t *routes; /* tokens x top_k */
    float *weights;   /* likewise */
    ExpertBatch batch;
    Buffer shared_output;

    Operand early_input; /* the stream as a later layer would see it now */
    uint32_t *votes;     /* by expert */
    uint16_t *guesses;
} MoeWork;

static MoeWork take_work(const Moe *moe, Pass *pass, Buffer in) {
    size_t experts = moe->shape->experts, pairs = (size_t)in.rows * moe->shape->top_k;
    MoeWork work;
    work.input = pass_operand(pass, in);
    work.logits = pass_buffer(pass, in.rows, experts);
    work.host_logits = pass_host_memory(pass, in.rows * experts * sizeof(float));
    work.routes = pass_host_memory(pass, pairs * sizeof(uint16_t));
    work.weights = pass_host_memory(pass, pairs * sizeof(float));
    work.batch = expert_batch_take(&moe->experts, pass, *moe->shape);
    work.shared_output = pass_buffer(pass, moe->spec.shared ? in.rows : 0, in.columns);
    work.early_input = pass_operand(pass, pass_buffer(pass, min_u64(in.rows, GUESSING_TOKENS), in.columns));
    work.votes = pass_host_memory(pass, experts * sizeof(uint32_t));
    work.guesses = pass_host_memory(pass, experts * sizeof(uint16_t));
    return work;
}

static void score_experts(const Moe *moe, Pass *pass, const Operand *input, MoeWork *work) {
    Buffer logits = buffer_rows(work->logits, 0, input->values.rows);
    linear_apply(&moe->router, pass, input, logits);
    pass->device->ops->download(pass->device, work->host_logits, logits);
}

static uint32_t ranked_count(const Moe *moe) {
    return min_u64(moe->shape->top_k + RUNNERS_UP, moe->shape->experts);
}

static uint32_t weigh_near_misses(const Moe *moe, const float *logits, const uint16_t *ranked,
                                  ExpertGuess *near_misses) {
    uint32_t top_k = moe->shape->top_k, count = ranked_count(moe) - top_k;
    for (uint32_t i = 0; i < count; i++)
        near_misses[i] = (ExpertGuess){ranked[top_k + i],
                                       router_score_ratio(logits, ranked[top_k + i], ranked[top_k - 1])};
    return count;
}

static Status fail_not_finite(const Moe *moe, const Pass *pass) {
    char what[48];
    snprintf(what, sizeof what, "a router score in layer %d", moe->model_layer);
    return pass_fail_not_finite(pass, what);
}

/* Routes the tokens and starts reading the experts that are missing. */
static Status moe_begin(const Moe *moe, Pass *pass, MoeWork *work) {
    const CacheShape *shape = moe->shape;
    uint32_t tokens = pass->token_count;
    uint16_t ranked[MAX_GUESSES];
    score_experts(moe, pass, &work->input, work);
    for (size_t token = 0; token < tokens; token++) {
        const float *logits = work->host_logits + token * shape->experts;
        if (!router_rank(&moe->spec.router, logits, tokens == 1 ? ranked_count(moe) : shape->top_k, ranked))
            return fail_not_finite(moe, pass);
        router_weigh(&moe->spec.router, logits, ranked, work->weights + token * shape->top_k);
        memcpy(work->routes + token * shape->top_k, ranked, shape->top_k * sizeof *ranked);
        memcpy(pass->routes + (token * shape->layers + moe->index) * shape->top_k, ranked,
               shape->top_k * sizeof *ranked);
    }
    ExpertGuess near_misses[RUNNERS_UP];
    uint32_t near_miss_count =
        tokens == 1 ? weigh_near_misses(moe, work->host_logits, ranked, near_misses) : 0;
    expert_cache_begin(pass->cache, moe->index,
                       (Routing){work->routes, tokens, near_misses, near_miss_count});
    expert_batch_sort(&work->batch, work->routes, tokens, *shape);
    return STATUS_OK;
}

/* A chunk wants the experts that one token ranks high or that several choose. */
static uint32_t guess_by_vote(const Moe *moe, MoeWork *work) {
    const CacheShape *shape = moe->shape;
    memset(work->votes, 0, shape->experts * sizeof *work->votes);
    for (size_t token = 0; token < work->early_input.values.rows; token++) {
        uint16_t ranked[MAX_TOP_K];
        if (!router_rank(&moe->spec.router, work->host_logits + token * shape->experts, shape->top_k, ranked))
            return 0;
        for (uint32_t rank = 0; rank < shape->top_k; rank++)
            work->votes[ranked[rank]] += 2 * rank < shape->top_k ? LEAST_VOTES : 1;
    }
    uint32_t count = 0;
    for (uint32_t expert = 0; expert < shape->experts; expert++) {
        if (work->votes[expert] < LEAST_VOTES)
            continue;
        uint32_t place = count++;
        for (; place > 0 && work->votes[work->guesses[place - 1]] < work->votes[expert]; place--)
            work->guesses[place] = work->guesses[place - 1];
        work->guesses[place] = (uint16_t)expert;
    }
    return count;
}

/* Applies a later layer's router to the stream as it is now. */
static void look_ahead(const Moe *later, Pass *pass, MoeWork *work, uint32_t distance) {
    double start = clock_seconds();
    Buffer early = work->early_input.values;
    norm_apply(later->spec.input_norm, pass,
               buffer_rows(pass->stream, pass->token_count - early.rows, early.rows), early);
    pass->device->ops->reset_operand(pass->device, &work->early_input);
    score_experts(later, pass, &work->early_input, work);
    uint32_t count = ranked_count(later);
    if (pass->token_count > 1)
        count = guess_by_vote(later, work);
    else if (!router_rank(&later->spec.router, work->host_logits, count, work->guesses))
        count = 0;
    expert_cache_guess(pass->cache, distance, work->guesses, count, clock_seconds() - start);
}

/* Runs the experts as they arrive, and sums them in the order of their ranks. */
static Status moe_finish(const Moe *moe, Pass *pass, const MoeWork *work, Buffer out) {
    Device *device = pass->device;
    TRY(experts_run(&moe->experts, pass, &work->input, &work->batch));
    device->ops->mix_rows(device, out, work->batch.outputs, work->batch.pair_rows, work->weights,
                          moe->shape->top_k);
    if (moe->spec.shared)
        device->ops->add(device, out, work->shared_output, 1);
    pass_charge(pass, WORK_EXPERTS);
    return STATUS_OK;
}

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const Moe *moe = (const Moe *)layer;
    MoeWork work = take_work(moe, pass, in);
    if (!pass_is_measuring(pass)) {
        TRY(moe_begin(moe, pass, &work));
        const Moe *later = moe->next;
        for (uint32_t distance = 1; later && distance <= MAX_LOOK_AHEAD; distance++, later = later->next)
            if (expert_cache_wants_guesses(pass->cache, distance))
                look_ahead(later, pass, &work, distance);
        pass_charge(pass, WORK_ROUTING);
    }
    if (moe->spec.shared)
        TRY(layer_run(moe->spec.shared, pass, in, work.shared_output));
    return pass_is_measuring(pass) ? STATUS_OK : moe_finish(moe, pass, &work, out);
}

const Layer *moe_create(Builder *builder, const MoeSpec *spec) {
    const Router *router = &spec->router;
    if (router->top_k > router->experts)
        builder_fail(builder, STATUS_DAMAGED, "it chooses %u experts out of %u", router->top_k,
                     router->experts);
    if (router->top_k > MAX_TOP_K || router->experts > MAX_EXPERTS)
        builder_fail(builder, STATUS_UNSUPPORTED, "choosing %u of %u experts is beyond the limit, %d of %d",
                     router->top_k, router->experts, MAX_TOP_K, MAX_EXPERTS);
    Moe *moe = builder_allocate(builder, sizeof *moe);
    if (!moe)
        return NULL;
    CacheShape *shape = &builder->network->moe;
    shape->experts = router->experts;
    shape->top_k = router->top_k;
    *moe = (Moe){
        {.forward = forward}, *spec, .shape = shape, .index = shape->layers, .model_layer = builder->layer};
    linear_init(&moe->router, builder, spec->router_names, router->experts, spec->width);
    experts_init(&moe->experts, builder, &spec->expert_names, spec->width, spec->inner_width);
    if (builder->last_moe)
        ((Moe *)builder->last_moe)->next = moe;
    builder->last_moe = moe;
    return &moe->layer;
}
