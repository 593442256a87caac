/* docs/reference/file-formats.md specifies this arithmetic. Saved sessions depend on it, and on its
 * constants. */
#include "runtime/layers/attention/kv_calibration.h"

#include <math.h>
#include <string.h>

#include "kernels/types/blocks.h"

/* The queries of every eighth token balance the channels of Granite 3.1 as well as those of all tokens do. */
enum { SAMPLE_STEP = 8, SAMPLES = KV_PAGE_TOKENS / SAMPLE_STEP };

/* These shares of a head's mean power are added to each channel's. They bound the balance, in case a channel
 * that was quiet on the first page is not so later. */
#define QUERY_FLOOR 0.02f
#define KEY_FLOOR 0.1f

struct KvCalibration {
    Layer layer;
    KvCache first_page; /* its shape */
    uint32_t group;     /* query heads for each KV head */
    const Rope *rope;
};

typedef struct {
    DeviceMemory *page;     /* the first page in F16, and then the balance */
    bool unused;            /* the sequence was restored from a state that had no calibration */
    uint32_t centred_pages; /* pages whose centres are in place; 0 until the first page has been measured */
    float rows[];           /* these, with a value for each channel of each KV head */
} CalibrationState;

/* Each sample's row holds the squares of that token's queries, summed over the heads that share a KV head. */
enum { ROW_MEAN, ROW_BALANCE, ROW_FIRST_SAMPLE, ROW_COUNT = ROW_FIRST_SAMPLE + SAMPLES };

static const KvCalibration *calibration_of(const Layer *layer) {
    return (const KvCalibration *)layer;
}

static size_t channel_count(const KvCalibration *calibration) {
    return (size_t)calibration->first_page.heads * calibration->first_page.key_size;
}

static float *row_of(const KvCalibration *calibration, CalibrationState *state, size_t row) {
    return state->rows + row * channel_count(calibration);
}

static KvCache first_page_of(const KvCalibration *calibration, const CalibrationState *state) {
    KvCache cache = calibration->first_page;
    cache.pages = &state->page;
    return cache;
}

static Buffer floats_at(DeviceMemory *memory, size_t offset, size_t count) {
    return (Buffer){
        .memory = (DeviceMemory *)((char *)memory + offset), .rows = 1, .columns = count, .stride = count};
}

static Buffer balance_of(const KvCalibration *calibration, const CalibrationState *state,
                         const Device *device) {
    return floats_at(state->page, device->ops->kv_page_bytes(&calibration->first_page),
                     channel_count(calibration));
}

/* ---- The state ---- */

static size_t state_bytes(const Layer *layer, uint32_t context) {
    (void)context;
    return sizeof(CalibrationState) + ROW_COUNT * channel_count(calibration_of(layer)) * sizeof(float);
}

static size_t page_bytes(const Layer *layer, const Device *device) {
    const KvCalibration *calibration = calibration_of(layer);
    return device->ops->kv_page_bytes(&calibration->first_page) + channel_count(calibration) * sizeof(float);
}

static uint32_t page_count(const Layer *layer, uint32_t tokens) {
    (void)layer;
    return tokens > 0 ? 1 : 0;
}

static bool reserve(const Layer *layer, void *state, StateMemory *memory, uint32_t tokens) {
    CalibrationState *held = state;
    if (!held->page && tokens > 0)
        held->page = arena_take_page(memory->arena, &memory->pages, page_bytes(layer, memory->device));
    return held->page || tokens == 0;
}

static uint32_t on_first_page(uint32_t tokens) {
    return min_u64(tokens, KV_PAGE_TOKENS);
}

static size_t sample_bytes(const KvCalibration *calibration, uint32_t tokens) {
    return on_first_page(tokens) / SAMPLE_STEP * channel_count(calibration) * sizeof(float);
}

/* A word that says whether the calibration is used, the samples, and the first page. */
static size_t saved_bytes(const Layer *layer, uint32_t tokens) {
    const KvCalibration *calibration = calibration_of(layer);
    return sizeof(uint32_t) + sample_bytes(calibration, tokens) +
           on_first_page(tokens) * kv_token_bytes(&calibration->first_page);
}

static void save(const Layer *layer, const void *state, Device *device, uint32_t tokens, void *to) {
    const KvCalibration *calibration = calibration_of(layer);
    const CalibrationState *held = state;
    if (held->unused) {
        memset(to, 0, saved_bytes(layer, tokens));
        return;
    }
    const uint32_t used = 1;
    to = mempcpy(to, &used, sizeof used);
    to = mempcpy(to, held->rows + ROW_FIRST_SAMPLE * channel_count(calibration),
                 sample_bytes(calibration, tokens));
    KvCache cache = first_page_of(calibration, held);
    device->ops->kv_export(device, &cache, 0, on_first_page(tokens), to);
}

/* The balance and the centres are not saved. The next pass works them out again. */
static void restore(const Layer *layer, void *state, Device *device, uint32_t tokens, const void *from) {
    const KvCalibration *calibration = calibration_of(layer);
    CalibrationState *held = state;
    held->unused = !from || load_u32(from) == 0;
    held->centred_pages = 0;
    if (held->unused)
        return;
    const char *samples = (const char *)from + sizeof(uint32_t);
    memcpy(row_of(calibration, held, ROW_FIRST_SAMPLE), samples, sample_bytes(calibration, tokens));
    KvCache cache = first_page_of(calibration, held);
    device->ops->kv_import(device, &cache, 0, on_first_page(tokens),
                           samples + sample_bytes(calibration, tokens));
}

static const StateKind calibration_kind = {.bytes = state_bytes,
                                           .page_bytes = page_bytes,
                                           .page_count = page_count,
                                           .reserve = reserve,
                                           .saved_bytes = saved_bytes,
                                           .save = save,
                                           .restore = restore};

bool is_kv_calibration(const Layer *layer) {
    return layer->state == &calibration_kind;
}

void kv_layer_calibrate(KvLayer *kv, NetworkBuilder *builder, uint32_t query_heads, const Rope *rope) {
    if (!kv_is_rotated(kv->shape.type) || kv->window > 0 || kv->shape.scattered)
        return;
    KvCalibration *calibration = builder_allocate(builder, sizeof *calibration);
    if (!calibration)
        return;
    *calibration = (KvCalibration){.layer = {.state = &calibration_kind},
                                   .first_page = kv_first_page_shape(&kv->shape),
                                   .group = query_heads / kv->shape.heads,
                                   .rope = rope};
    kv->shape.calibrated = true;
    kv->calibration = calibration;
    builder_add_state(builder, &calibration->layer);
}

/* ---- Measuring the first page ---- */

/* The room holds in turn a token's queries, the first page, and a page's centres. */
void *kv_calibration_room(const KvCalibration *calibration, Scratch *scratch) {
    size_t query_bytes = calibration->group * channel_count(calibration) * sizeof(float);
    return scratch_host_memory(
        scratch, max_u64(query_bytes, KV_PAGE_TOKENS * kv_token_bytes(&calibration->first_page)));
}

static void sample_queries(const KvCalibration *calibration, Device *device, Buffer token_queries,
                           float *room, float *powers) {
    size_t size = calibration->first_page.key_size;
    device->ops->download(device, room, token_queries);
    memset(powers, 0, channel_count(calibration) * sizeof *powers);
    for (size_t head = 0; head < token_queries.columns / size; head++)
        for (size_t i = 0; i < size; i++)
            powers[head / calibration->group * size + i] += room[head * size + i] * room[head * size + i];
}

/* Divides a head's powers by their mean. RoPE moves power between the channels of a pair, so each pair shares
 * its own equally. */
static void normalise_powers(const KvCalibration *calibration, float *powers) {
    size_t size = calibration->first_page.key_size;
    float total = 0;
    for (size_t i = 0; i < size; i++)
        total += powers[i];
    for (size_t i = 0; i < size; i++)
        powers[i] = total > 0 ? powers[i] / total * (float)size : 1;
    for (uint32_t pair = 0; pair < rope_width(calibration->rope) / 2; pair++) {
        RopePair channels = rope_pair(calibration->rope, pair);
        float shared = (powers[channels.first] + powers[channels.second]) / 2;
        powers[channels.first] = shared;
        powers[channels.second] = shared;
    }
}

/* The error of a score is the quantiser's error, which the rotation spreads evenly over the channels, times
 * the query. Its expected square is least when each channel of the keys is multiplied, and that of the
 * queries divided, by the fourth root of the queries' power over the keys'. */
static void measure_head(const KvCalibration *calibration, CalibrationState *state, const uint16_t *page,
                         size_t head) {
    size_t size = calibration->first_page.key_size;
    size_t token_values = kv_token_bytes(&calibration->first_page) / sizeof *page;
    size_t start = head * size;
    float *mean = row_of(calibration, state, ROW_MEAN) + start;
    float key_powers[KV_MAX_ROTATED] = {0};
    float query_powers[KV_MAX_ROTATED] = {0};
    for (size_t i = 0; i < size; i++) {
        mean[i] = 0;
        for (size_t token = 0; token < KV_PAGE_TOKENS; token++)
            mean[i] += float_from_half(page[token * token_values + start + i]) / KV_PAGE_TOKENS;
        for (size_t token = 0; token < KV_PAGE_TOKENS; token++) {
            float deviation = float_from_half(page[token * token_values + start + i]) - mean[i];
            key_powers[i] += deviation * deviation;
        }
        for (size_t sample = 0; sample < SAMPLES; sample++)
            query_powers[i] += row_of(calibration, state, ROW_FIRST_SAMPLE + sample)[start + i];
    }
    normalise_powers(calibration, key_powers);
    normalise_powers(calibration, query_powers);
    float *balance = row_of(calibration, state, ROW_BALANCE) + start;
    for (size_t i = 0; i < size; i++)
        balance[i] = sqrtf(sqrtf((query_powers[i] + QUERY_FLOOR) / (key_powers[i] + KEY_FLOOR)));
}

static void measure_first_page(const KvCalibration *calibration, CalibrationState *state, Device *device,
                               void *room) {
    KvCache cache = first_page_of(calibration, state);
    device->ops->kv_export(device, &cache, 0, KV_PAGE_TOKENS, room);
    for (size_t head = 0; head < cache.heads; head++)
        measure_head(calibration, state, room, head);
    device->ops->upload(device, balance_of(calibration, state, device),
                        row_of(calibration, state, ROW_BALANCE));
}

/* The keys' offset is steady only before RoPE. So a page's centre is the first page's mean, rotated on by the
 * positions between the two pages. */
static void write_centres(const KvCalibration *calibration, CalibrationState *state, Device *device,
                          const KvCache *cache, uint32_t page, void *room) {
    size_t channels = channel_count(calibration);
    float *centres = room;
    uint16_t *halves = (uint16_t *)(centres + channels);
    memcpy(centres, row_of(calibration, state, ROW_MEAN), channels * sizeof *centres);
    if (calibration->rope)
        rope_advance(calibration->rope, centres, cache->heads, cache->key_size, page * KV_PAGE_TOKENS);
    for (size_t i = 0; i < channels; i++)
        centres[i] *= row_of(calibration, state, ROW_BALANCE)[i];
    for (size_t head = 0; head < cache->heads; head++)
        kv_rotate(centres + head * cache->key_size, kv_key_signs, cache->key_size, false);
    for (size_t i = 0; i < channels; i++)
        halves[i] = half_from_float(centres[i]);
    /* An upload copies bits, so two halves travel as one float. */
    device->ops->upload(device, floats_at(cache->pages[page], kv_centres_offset(cache), channels / 2),
                        (void *)halves);
}

static void store_some(Device *device, const KvView *view, NewTokens tokens, uint32_t first, uint32_t count) {
    if (count > 0)
        device->ops->kv_store(device, &view->cache, view->position + first,
                              buffer_rows(tokens.keys, first, count),
                              buffer_rows(tokens.values, first, count));
}

void kv_calibration_store(const KvCalibration *calibration, Device *device, const Sequence *sequence,
                          void *room, KvView *view, NewTokens tokens) {
    CalibrationState *state = sequence->states[calibration->layer.state_index];
    uint32_t position = view->position;
    uint32_t end = position + tokens.keys.rows;
    if (state->unused) {
        view->cache.calibrated = false;
        store_some(device, view, tokens, 0, end - position);
        return;
    }
    view->cache.first_page = state->page;
    view->cache.balance = balance_of(calibration, state, device).memory;

    uint32_t early = on_first_page(end) - on_first_page(position);
    store_some(device, view, tokens, 0, early);
    for (uint32_t token = position; token < position + early; token++)
        if ((token + 1) % SAMPLE_STEP == 0)
            sample_queries(calibration, device, buffer_rows(tokens.queries, token - position, 1), room,
                           row_of(calibration, state, ROW_FIRST_SAMPLE + token / SAMPLE_STEP));

    /* A truncation or a failed pass may have left a measurement of other tokens, or given pages back. */
    uint32_t held_pages = position < KV_PAGE_TOKENS ? 0 : divide_up(position, KV_PAGE_TOKENS);
    state->centred_pages = min_u64(state->centred_pages, held_pages);
    if (end <= KV_PAGE_TOKENS)
        return;
    if (state->centred_pages == 0) {
        measure_first_page(calibration, state, device, room);
        state->centred_pages = 1;
    }
    for (; state->centred_pages < divide_up(end, KV_PAGE_TOKENS); state->centred_pages++)
        write_centres(calibration, state, device, &view->cache, state->centred_pages, room);
    store_some(device, view, tokens, early, end - position - early);
}
