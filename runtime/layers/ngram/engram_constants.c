#include "runtime/layers/ngram/engram_constants.h"

#include "runtime/layers/ngram/token_map.h"

struct Engram {
    uint32_t classes;    /* of tokens; known only for a checkpoint */
    int32_t padding;     /* the class that stands for tokens before the start of the text */
    int32_t token_map[]; /* each token's class */
};

/* ---- The multipliers. DeepSeek draws them from NumPy's default generator, which is PCG64 behind a
 * SeedSequence, so both are reproduced here, with their published constants. ---- */

enum { SEED_PER_LAYER = 10007, POOL_WORDS = 4 };

__extension__ typedef unsigned __int128 Wide;

typedef struct {
    Wide state, increment;
} Pcg64;

/* Hashes a word with a key, which then moves on by `step`. */
static uint32_t hash_word(uint32_t word, uint32_t *key, uint32_t step) {
    word ^= *key;
    *key *= step;
    word *= *key;
    return word ^ word >> 16;
}

static void expand_seed(uint32_t seed, uint64_t numbers[4]) {
    const uint32_t mixing_step = 0x931e8875;
    uint32_t key = 0x43b0d7e5;
    uint32_t pool[POOL_WORDS];
    for (size_t i = 0; i < POOL_WORDS; i++)
        pool[i] = hash_word(i == 0 ? seed : 0, &key, mixing_step);
    for (size_t from = 0; from < POOL_WORDS; from++) {
        for (size_t to = 0; to < POOL_WORDS; to++) {
            if (to == from)
                continue;
            uint32_t mixed = 0xca01f9dd * pool[to] - 0x4973f715 * hash_word(pool[from], &key, mixing_step);
            pool[to] = mixed ^ mixed >> 16;
        }
    }
    const uint32_t output_step = 0x58f38ded;
    key = 0x8b51f9dd;
    for (size_t i = 0; i < 4; i++) {
        uint64_t low = hash_word(pool[2 * i % POOL_WORDS], &key, output_step);
        uint64_t high = hash_word(pool[(2 * i + 1) % POOL_WORDS], &key, output_step);
        numbers[i] = high << 32 | low;
    }
}

static uint64_t pcg_next(Pcg64 *pcg) {
    const Wide multiplier = (Wide)0x2360ed051fc65da4 << 64 | 0x4385df649fccf645;
    pcg->state = pcg->state * multiplier + pcg->increment;
    uint64_t folded = (uint64_t)(pcg->state >> 64) ^ (uint64_t)pcg->state;
    unsigned rotation = (unsigned)(pcg->state >> 122);
    return folded >> rotation | folded << (64 - rotation) % 64;
}

static Pcg64 pcg_from_seed(uint32_t seed) {
    uint64_t numbers[4];
    expand_seed(seed, numbers);
    Pcg64 pcg = {.state = 0, .increment = ((Wide)numbers[2] << 64 | numbers[3]) << 1 | 1};
    pcg_next(&pcg);
    pcg.state += (Wide)numbers[0] << 64 | numbers[1];
    pcg_next(&pcg);
    return pcg;
}

/* Draws a number below `bound` by Lemire's method, as NumPy does for bounds of more than 32 bits. */
static uint64_t pcg_below(Pcg64 *pcg, uint64_t bound) {
    for (;;) {
        Wide product = (Wide)pcg_next(pcg) * bound;
        if ((uint64_t)product >= -bound % bound)
            return (uint64_t)(product >> 64);
    }
}

/* The multipliers are odd, and small enough that no class times one overflows. */
static void draw_multipliers(uint32_t layer, uint32_t classes, int64_t *multipliers, uint32_t count) {
    Pcg64 pcg = pcg_from_seed(SEED_PER_LAYER * layer);
    for (uint32_t i = 0; i < count; i++)
        multipliers[i] = (int64_t)(2 * pcg_below(&pcg, INT64_MAX / classes / 2) + 1);
}

/* ---- The token map ---- */

static void read_listed_map(NetworkBuilder *builder, Engram *engram) {
    const json_t *list = config_value(builder, "engram.token_map");
    for (size_t token = 0; token < builder->network->vocab_size; token++) {
        const json_t *entry = json_array_get(list, token);
        json_int_t number = json_is_integer(entry) ? json_integer_value(entry) : -1;
        if (number < 0 || number > INT32_MAX) {
            builder_fail(builder, STATUS_DAMAGED, "engram.token_map in its metadata gives token %zu no class",
                         token);
            return;
        }
        engram->token_map[token] = (int32_t)number;
    }
}

/* The count of classes is the only check that the map is the one that the model was trained with. */
static Status derive_map(const ModelSource *source, uint32_t tokens, Engram *engram) {
    Tokenizer *tokenizer;
    uint32_t classes = 0;
    TRY(tokenizer_from_folder(source->folder, &tokenizer));
    int32_t size = tokenizer_size(tokenizer);
    Status status = (uint32_t)size == tokens
                        ? token_map_compute(tokenizer, engram->token_map, &classes)
                        : FAIL(STATUS_DAMAGED, "it has %d tokens, and the model has %u", size, tokens);
    tokenizer_destroy(tokenizer);
    if (status == STATUS_OK && classes != engram->classes)
        return FAIL(STATUS_DAMAGED, "its tokens fall into %u classes, but engram_compressed_vocab_size is %u",
                    classes, engram->classes);
    return status;
}

const Engram *engram_read(NetworkBuilder *builder) {
    if (json_array_size(config_value(builder, ENGRAM_LAYER_KEYS)) == 0)
        return NULL;
    uint32_t tokens = builder->network->vocab_size;
    const char *pad_keys = "engram_pad_token_id|engram.pad_token_id";
    uint32_t pad = config_count_or(builder, pad_keys, 0);
    if (!config_value(builder, pad_keys) || pad >= tokens)
        builder_fail(builder, STATUS_DAMAGED, "its n-grams need a token id in engram_pad_token_id");
    Engram *engram = builder_allocate(builder, sizeof *engram + tokens * sizeof *engram->token_map);
    if (!engram)
        return NULL;
    if (builder_reads_gguf(builder))
        read_listed_map(builder, engram);
    else
        engram->classes = config_count(builder, "engram_compressed_vocab_size");
    if (builder_ok(builder) && !builder_reads_gguf(builder) && !builder->source->config_only) {
        builder->status = derive_map(builder->source, tokens, engram);
        if (!builder_ok(builder))
            error_prefix("%s: its n-grams need the model's own tokenizer", builder->source->path);
    }
    engram->padding = engram->token_map[pad];
    return engram;
}

/* ---- A layer's hash ---- */

static void derive_constants(NetworkBuilder *builder, const Engram *engram, uint32_t number,
                             NgramHash *hash) {
    int64_t *multipliers = builder_allocate(builder, hash->longest * sizeof *multipliers);
    int64_t *offsets = builder_allocate(builder, hash->heads * sizeof *offsets);
    int64_t *sizes = builder_allocate(builder, hash->heads * sizeof *sizes);
    if (!builder_ok(builder))
        return;
    draw_multipliers((uint32_t)builder->layer, engram->classes, multipliers, hash->longest);
    uint64_t rows =
        ngram_prime_sizes(config_count_or(builder, "engram_vocab_size", 0), hash->heads, number, sizes);
    for (uint32_t head = 1; head < hash->heads; head++)
        offsets[head] = offsets[head - 1] + sizes[head - 1];
    json_int_t stated =
        json_integer_value(json_array_get(config_value(builder, "engram_num_embeddings"), number));
    if (rows != (uint64_t)stated)
        builder_fail(
            builder, STATUS_DAMAGED,
            "engram_vocab_size gives layer %d's table %llu rows, but engram_num_embeddings gives it %lld",
            builder->layer, (unsigned long long)rows, (long long)stated);
    ngram_hash_set_rows(hash, builder, rows);
    hash->multipliers = multipliers;
    hash->offsets = offsets;
    hash->sizes = sizes;
}

const NgramHash *engram_hash_create(NetworkBuilder *builder, const Engram *engram) {
    uint32_t number = (uint32_t)config_layer_place(builder, ENGRAM_LAYER_KEYS);
    if (number >= MAX_LAYERS)
        builder_fail(builder, STATUS_DAMAGED, "engram_layer_ids lists more than %d layers", MAX_LAYERS);
    uint32_t longest = config_count(builder, "engram_max_ngram_size|ple.ngram_size");
    NgramHash *hash =
        ngram_hash_allocate(builder, longest, config_count(builder, "engram_n_heads|ple.heads_per_ngram"));
    if (!hash)
        return NULL;
    hash->token_map = engram->token_map;
    hash->padding = engram->padding;
    if (builder_reads_gguf(builder))
        ngram_hash_read_gguf(hash, builder, number);
    else
        derive_constants(builder, engram, number, hash);
    return hash;
}
