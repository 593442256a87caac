/* Each time a layer has run, two chances are estimated for each of its experts: that the next token will
 * choose it, and, failing that, that a token soon after will. They start from aged frequency, and one
 * learner for all layers corrects them from the inputs listed below. Everything lies in one allocation. */
#include "cache/policy/reuse_predictor.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cache/policy/history.h"
#include "cache/policy/learner.h"

/* The numbers in this file are one set for all models, chosen on the traces that docs/guide/hit-rates.md
 * names. After changing one, compare its table of results with `offload-bench hits`. */

/* Use is averaged with half-lives of about 3, 12, 70 and 1,000 tokens. */
enum { RATE_COUNT = 4, AGED = 1, LONG_RUN = 3 };
static const float RATES[RATE_COUNT] = {0.2f, AGING_RATE, 0.01f, 0.0007f};

/* The votes ask what came next after many similar tokens, what came next after the most similar ones, and
 * what came two, and three or four, tokens later. */
enum { VOTE_COUNT = 4 };
static const VoteQuery VOTE_QUERIES[VOTE_COUNT] = {
    {.first = 1, .last = 1, .power = 2},
    {.first = 1, .last = 1, .power = 7},
    {.first = 2, .last = 2, .power = 3},
    {.first = 3, .last = 4, .power = 3},
};

typedef enum {
    NEXT, /* the two outputs; as inputs, the log odds by aged frequency */
    LATER,
    IN_ONE,
    IN_USED, /* by this token */
    IN_RANK,
    IN_USAGE,
    IN_VOTES = IN_USAGE + RATE_COUNT,
    IN_FOLLOWS = IN_VOTES + VOTE_COUNT,
    IN_DEPTH, /* of the layer */
    IN_NEAR_MISS,
    IN_NEAR_MISSES_BEFORE,
    INPUT_COUNT
} PredictorInput;
_Static_assert((int)INPUT_COUNT <= MOST_INPUTS, "the learner has room for every input");

enum {
    /* After its first EAGER_STEPS, the learner trains on a random one in TRAIN_EVERY layers, to save time. */
    EAGER_STEPS = 2000,
    TRAIN_EVERY = 5,
    /* How many tokens' evidence an even spread is worth, and an earlier run's usage. */
    EVEN_TOKENS = 4,
    SEED_TOKENS = 256,
    /* Beyond so many, experts share the rows of `follows`, so that its size stops growing as a square. */
    MOST_ROWS = 512,
};

/* This keeps an idle expert's average from decaying into slow subnormal numbers. */
static const float LEAST_USE = 1e-9f;

/* The aged frequency blends two of the averages, and has a floor so that its logarithm is finite. */
static const float AGED_SHARE = 0.9f;
static const float LONG_RUN_SHARE = 0.1f;
static const float LEAST_FREQUENCY = 1e-4f;
/* Before the learner corrects it, the chance of use by the next token blends that with the use by this token.
 */
static const float NEXT_FREQUENCY_SHARE = 0.8f;
static const float NEXT_USED_SHARE = 0.2f;
/* A near miss starts out as about a third of a use. The learner finds out what it is really worth. */
static const float NEAR_MISS_SHARE = 0.07f;

/* Each token keeps FOLLOWS_KEPT of an entry of `follows`, and adds its error times FOLLOWS_STEP. So entries
 * settle within FOLLOWS_STEP / (1 - FOLLOWS_KEPT), which fits 16 bits. */
static const float FOLLOWS_STEP = 160;
static const float FOLLOWS_KEPT = 0.995f;

/* These bring the inputs to about the range from -1 to 1, so that one learning rate suits all of them. The
 * quick averages go through a square root. The slow ones and the votes go through a logarithm, whose floor
 * says how small a share can still be told from 0. */
static const float ROOT_SCALE = 2;
static const float ROOT_OFFSET = 0.4f;
static const float LOG_SCALE = 0.3f;
static const float LOG_OFFSET = 1.1f;
static const float USAGE_FLOOR = 0.002f;
static const float VOTE_FLOOR = 0.01f;
static const float FOLLOWS_SCALE = 1 / 2048.0f;

/* Earlier near misses are summed with a half-life of about four tokens, and a sum below the least becomes 0.
 */
static const float NEAR_MISSES_KEPT = 0.85f;
static const float NEAR_MISS_ADDED = 0.3f;
static const float LEAST_NEAR_MISSES = 1e-4f;

/* LATER is the chance for each token after the next. Its target blends the two estimates of one token later,
 * so it looks about three tokens ahead. Its errors weigh LATER_WEIGHT times as much as those of NEXT. */
static const float LATER_FROM_NEXT = 0.35f;
static const float LATER_FROM_LATER = 0.65f;
static const float LATER_WEIGHT = 4;
/* An expert that the next token passes over is assumed to hold its slot for this many more. */
static const float EXTRA_TOKENS_HELD = 2;
/* This many tokens are added to the wait until a layer next runs. The fewer, the more the nearest layers'
 * experts are favoured. */
static const float COMMON_WAIT = 0.4f;

typedef int16_t ShortLanes __attribute__((vector_size(2 * LANES), aligned(2 * LANES)));

typedef struct {
    Lanes *usage;        /* RATE_COUNT x blocks */
    Lanes *inputs;       /* blocks x INPUT_COUNT */
    Lanes *chances;      /* blocks x OUTPUTS */
    ShortLanes *follows; /* a row for each expert: by how much use after it has beaten the estimate */
    uint16_t *routes;    /* of the last token */
    float tokens;        /* how many tokens `usage` has seen */
    bool predicted;      /* whether inputs, chances and routes are those of the last token */
} PredictorLayer;

struct ReusePredictor {
    CacheShape shape;
    uint32_t blocks; /* of LANES experts; the last may be padded */
    LayerWorth *worth;
    PredictorLayer *layers;
    History history;
    Learner own_learner;
    Learner *learner;
    uint32_t noise;

    Lanes *real; /* 1 for an expert, 0 for padding */
    Lanes *used, *scratch, *old_inputs;
    TrainingTarget *targets;
};

static void lay_out(ReusePredictor *self, CacheShape shape, BumpAllocator *allocator) {
    size_t blocks = divide_up(shape.experts, LANES);
    self->blocks = (uint32_t)blocks;
    self->shape = shape;
    self->layers = bump_allocate(allocator, shape.layers, sizeof(PredictorLayer));
    for (uint32_t index = 0; index < shape.layers; index++) {
        PredictorLayer layer = {.tokens = EVEN_TOKENS};
        layer.usage = bump_allocate(allocator, blocks * RATE_COUNT, sizeof(Lanes));
        layer.inputs = bump_allocate(allocator, blocks * INPUT_COUNT, sizeof(Lanes));
        layer.chances = bump_allocate(allocator, blocks * OUTPUTS, sizeof(Lanes));
        layer.follows =
            bump_allocate(allocator, blocks * min_u64(shape.experts, MOST_ROWS), sizeof(ShortLanes));
        layer.routes = bump_allocate(allocator, shape.top_k, sizeof(uint16_t));
        if (self->layers)
            self->layers[index] = layer;
    }
    history_lay_out(&self->history, shape, allocator);
    self->real = bump_allocate(allocator, blocks, sizeof(Lanes));
    self->used = bump_allocate(allocator, blocks, sizeof(Lanes));
    self->scratch = bump_allocate(allocator, blocks, sizeof(Lanes));
    self->old_inputs = bump_allocate(allocator, blocks * INPUT_COUNT, sizeof(Lanes));
    self->targets = bump_allocate(allocator, blocks * OUTPUTS, sizeof(TrainingTarget));
}

size_t predictor_bytes(CacheShape shape) {
    ReusePredictor measured;
    BumpAllocator allocator = {0};
    bump_allocate(&allocator, 1, sizeof measured);
    lay_out(&measured, shape, &allocator);
    return allocator.used;
}

Status predictor_create(CacheShape shape, LayerWorth *worth, ReusePredictor *learner_owner,
                        ReusePredictor **predictor) {
    size_t bytes = predictor_bytes(shape);
    BumpAllocator allocator = {aligned_alloc(BUMP_ALIGNMENT, bytes), 0};
    if (!allocator.base)
        return FAIL_NO_MEMORY();
    ReusePredictor *self = memset(allocator.base, 0, bytes);
    *predictor = self;
    bump_allocate(&allocator, 1, sizeof *self);
    lay_out(self, shape, &allocator);
    self->worth = worth;
    learner_init(&self->own_learner, INPUT_COUNT);
    self->learner = learner_owner ? learner_owner->learner : &self->own_learner;
    for (uint32_t expert = 0; expert < shape.experts; expert++)
        ((float *)self->real)[expert] = 1;
    for (uint32_t index = 0; index < shape.layers; index++)
        for (uint32_t i = 0; i < self->blocks * RATE_COUNT; i++)
            self->layers[index].usage[i] = lanes_of((float)shape.top_k / (float)shape.experts);
    return STATUS_OK;
}

void predictor_destroy(ReusePredictor *predictor) {
    free(predictor);
}

static float *usage_at(const ReusePredictor *self, const PredictorLayer *layer, int rate) {
    return (float *)(layer->usage + rate * self->blocks);
}

static float *input_at(const PredictorLayer *layer, uint16_t expert, PredictorInput input) {
    return (float *)(layer->inputs + expert / LANES * INPUT_COUNT + input) + expert % LANES;
}

static ShortLanes *follows_row(const ReusePredictor *self, const PredictorLayer *layer, uint16_t expert) {
    return layer->follows + (size_t)(expert % MOST_ROWS) * self->blocks;
}

INLINED void mark_used(ReusePredictor *self, const uint16_t *routes) {
    memset(self->used, 0, self->blocks * sizeof(Lanes));
    for (uint32_t rank = 0; rank < self->shape.top_k; rank++)
        ((float *)self->used)[routes[rank]] = 1;
}

INLINED void average_in(const ReusePredictor *self, Lanes *usage, float rate) {
    for (uint32_t block = 0; block < self->blocks; block++)
        usage[block] += (self->used[block] + LEAST_USE - usage[block]) * rate;
}

/* Until there are enough tokens for its half-life, each average is a plain mean. */
INLINED void count_use(ReusePredictor *self, PredictorLayer *layer) {
    layer->tokens++;
    float least = 1 / layer->tokens;
    for (int rate = 0; rate < RATE_COUNT; rate++)
        average_in(self, layer->usage + rate * self->blocks, RATES[rate] > least ? RATES[rate] : least);
}

INLINED Lanes aged_frequency(Lanes aged, Lanes long_run) {
    return aged * AGED_SHARE + long_run * LONG_RUN_SHARE + LEAST_FREQUENCY;
}

INLINED void learn_what_follows(ReusePredictor *self, PredictorLayer *layer) {
    for (uint32_t block = 0; block < self->blocks; block++)
        self->scratch[block] = (self->used[block] - layer->chances[block * OUTPUTS + NEXT]) * FOLLOWS_STEP;
    for (uint32_t rank = 0; rank < self->shape.top_k; rank++) {
        ShortLanes *row = follows_row(self, layer, layer->routes[rank]);
        for (uint32_t block = 0; block < self->blocks; block++) {
            Lanes entry = __builtin_convertvector(__builtin_convertvector(row[block], LaneBits), Lanes);
            entry = entry * FOLLOWS_KEPT + self->scratch[block];
            row[block] = __builtin_convertvector(__builtin_convertvector(entry, LaneBits), ShortLanes);
        }
    }
}

/* Spreads small shares out over about -1 to 1. */
INLINED Lanes stretch(Lanes share, float least) {
    return lanes_log2(share + least) * LOG_SCALE + LOG_OFFSET;
}

/* Fills in the layer's inputs; those of the last token are in old_inputs. */
INLINED void describe_experts(ReusePredictor *self, uint32_t index, const uint16_t *routes) {
    PredictorLayer *layer = &self->layers[index];
    uint32_t blocks = self->blocks;
    uint32_t top_k = self->shape.top_k;
    for (uint32_t block = 0; block < blocks; block++) {
        Lanes *inputs = layer->inputs + block * INPUT_COUNT;
        Lanes used = self->used[block];
        const Lanes *old = self->old_inputs + block * INPUT_COUNT;
        const Lanes *usage = layer->usage + block;
        Lanes aged = aged_frequency(usage[AGED * blocks], usage[LONG_RUN * blocks]);
        inputs[NEXT] = lanes_log2(aged * NEXT_FREQUENCY_SHARE + used * NEXT_USED_SHARE);
        inputs[LATER] = lanes_log2(aged);
        inputs[IN_ONE] = lanes_of(1);
        inputs[IN_USED] = used;
        inputs[IN_RANK] = inputs[IN_NEAR_MISS] = lanes_of(0);
        for (int rate = 0; rate < RATE_COUNT; rate++)
            inputs[IN_USAGE + rate] = rate <= AGED
                                          ? lanes_root(usage[rate * blocks]) * ROOT_SCALE - ROOT_OFFSET
                                          : stretch(usage[rate * blocks], USAGE_FLOOR);
        inputs[IN_DEPTH] = lanes_of(2.0f * (float)index / (float)self->shape.layers - 1);
        Lanes near = old[IN_NEAR_MISSES_BEFORE] * NEAR_MISSES_KEPT + old[IN_NEAR_MISS] * NEAR_MISS_ADDED;
        inputs[IN_NEAR_MISSES_BEFORE] = lanes_gate(near, near - LEAST_NEAR_MISSES);

        LaneBits follows = {0};
        for (uint32_t rank = 0; rank < top_k; rank++)
            follows += __builtin_convertvector(follows_row(self, layer, routes[rank])[block], LaneBits);
        inputs[IN_FOLLOWS] = __builtin_convertvector(follows, Lanes) * FOLLOWS_SCALE;
    }
    for (uint32_t rank = 0; rank < top_k; rank++)
        *input_at(layer, routes[rank], IN_RANK) = 1 - 2.0f * (float)rank / (float)top_k;
    for (int query = 0; query < VOTE_COUNT; query++) {
        history_vote(&self->history, VOTE_QUERIES[query], self->scratch);
        for (uint32_t block = 0; block < blocks; block++)
            layer->inputs[block * INPUT_COUNT + IN_VOTES + query] = stretch(self->scratch[block], VOTE_FLOOR);
    }
}

/* Writes one block's scores where the policy reads them. */
INLINED void publish(ReusePredictor *self, uint32_t index, uint32_t block, Lanes scores) {
    uint32_t first = block * LANES;
    uint32_t left = self->shape.experts - first;
    double *out = self->worth[index].scores + first;
    if (left >= LANES) /* a fixed count becomes vector code */
        for (int lane = 0; lane < LANES; lane++)
            out[lane] = scores[lane];
    else
        for (uint32_t lane = 0; lane < left; lane++)
            out[lane] = scores[lane];
    self->worth[index].revision++;
}

/* An expert's score is its expected hits for each token that its slot is held. The slot may be held for
 * one token or, if that pays better, until the expert is used within the next few. */
INLINED void predict(ReusePredictor *self, uint32_t index, uint32_t block) {
    PredictorLayer *layer = &self->layers[index];
    Lanes *chances = layer->chances + block * OUTPUTS;
    learner_predict(self->learner, layer->inputs + block * INPUT_COUNT, chances);
    Lanes next = chances[NEXT];
    Lanes extra_tokens = (1 - next) * EXTRA_TOKENS_HELD;
    publish(self, index, block, lanes_max(next, (next + extra_tokens * chances[LATER]) / (1 + extra_tokens)));
}

/* NEXT is taught what happened. LATER is taught, for the experts that went unused, the new estimates. */
INLINED void train(ReusePredictor *self, const PredictorLayer *layer) {
    for (uint32_t block = 0; block < self->blocks; block++) {
        const Lanes *chances = layer->chances + block * OUTPUTS;
        Lanes used = self->used[block];
        Lanes real = self->real[block];
        TrainingTarget *targets = self->targets + block * OUTPUTS;
        targets[NEXT] = (TrainingTarget){used, real};
        targets[LATER] = (TrainingTarget){chances[NEXT] * LATER_FROM_NEXT + chances[LATER] * LATER_FROM_LATER,
                                          (real - used) * LATER_WEIGHT};
    }
    learner_train(self->learner, self->old_inputs, self->blocks, self->targets);
}

static bool should_train(ReusePredictor *self) {
    self->noise = next_noise(self->noise);
    return self->learner->steps < EAGER_STEPS || (self->noise >> 16) % TRAIN_EVERY == 0;
}

WIDE static void observe_token(ReusePredictor *self, uint32_t index, const uint16_t *routes) {
    PredictorLayer *layer = &self->layers[index];
    for (uint32_t rank = 0; rank < self->shape.top_k; rank++) {
        prefetch_bytes(follows_row(self, layer, layer->routes[rank]), self->blocks * sizeof(ShortLanes));
        prefetch_bytes(follows_row(self, layer, routes[rank]), self->blocks * sizeof(ShortLanes));
    }
    history_match(&self->history, routes, usage_at(self, layer, LONG_RUN));
    mark_used(self, routes);
    count_use(self, layer);
    if (layer->predicted)
        learn_what_follows(self, layer);
    Lanes *spare = self->old_inputs;
    self->old_inputs = layer->inputs;
    layer->inputs = spare;
    describe_experts(self, index, routes);
    for (uint32_t block = 0; block < self->blocks; block++)
        predict(self, index, block);
    if (layer->predicted && should_train(self))
        train(self, layer);

    memcpy(layer->routes, routes, self->shape.top_k * sizeof *routes);
    layer->predicted = true;
}

/* Counts a token's routing without predicting or learning from it. */
WIDE static void skim_token(ReusePredictor *self, PredictorLayer *layer, const uint16_t *routes) {
    history_skip(&self->history, routes);
    mark_used(self, routes);
    count_use(self, layer);
    layer->predicted = false;
}

void predictor_observe(ReusePredictor *predictor, uint32_t layer, const uint16_t *routes, uint32_t tokens) {
    uint32_t layers = predictor->shape.layers;
    history_start_layer(&predictor->history, layer);
    /* Only the end of a long chunk is learnt from, which bounds its cost. */
    for (uint32_t left = tokens; left > 0; left--, routes += predictor->shape.top_k) {
        if (left > MOST_MATCHED)
            skim_token(predictor, &predictor->layers[layer], routes);
        else
            observe_token(predictor, layer, routes);
    }
    if (layer + 1 == layers)
        history_finish_chunk(&predictor->history);

    /* The sooner a layer runs, the less it costs to hold its experts until then. The fixed part stands for
     * the tokens after that, which every expert waits for alike. */
    for (uint32_t index = 0; index < layers; index++) {
        uint32_t wait = index > layer ? index - layer : index + layers - layer;
        predictor->worth[index].scale = (float)layers / ((float)wait + COMMON_WAIT * (float)layers);
    }
}

WIDE void predictor_near_misses(ReusePredictor *predictor, uint32_t layer, const ExpertGuess *guesses,
                                uint32_t count) {
    const PredictorLayer *state = &predictor->layers[layer];
    for (uint32_t i = 0; state->predicted && i < count; i++) {
        uint16_t expert = guesses[i].expert;
        float weight = clamp_share(guesses[i].weight);
        float *log_odds = input_at(state, expert, NEXT);
        *log_odds = lanes_log2(lanes_exp2(lanes_of(*log_odds)) + weight * NEAR_MISS_SHARE)[0];
        *input_at(state, expert, IN_NEAR_MISS) = weight;
        predict(predictor, layer, expert / LANES);
    }
}

void predictor_seed(ReusePredictor *predictor, const float *usage) {
    for (uint32_t index = 0; index < predictor->shape.layers; index++) {
        PredictorLayer *layer = &predictor->layers[index];
        layer->tokens = SEED_TOKENS;
        for (uint32_t expert = 0; expert < predictor->shape.experts; expert++) {
            float share = clamp_share(*usage++);
            predictor->worth[index].scores[expert] = share;
            for (int rate = 0; rate < RATE_COUNT; rate++)
                usage_at(predictor, layer, rate)[expert] = share;
        }
        predictor->worth[index].revision++;
    }
}

float predictor_chance(const ReusePredictor *predictor, uint32_t layer, uint16_t expert) {
    return predictor->layers[layer].chances[expert / LANES * OUTPUTS + NEXT][expert % LANES];
}
