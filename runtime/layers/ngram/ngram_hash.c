#include "runtime/layers/ngram/ngram_hash.h"

#include <string.h>

/* ---- The state: every token, so that it can be truncated. ---- */

static size_t token_bytes(const Layer *layer, uint32_t tokens) {
    (void)layer;
    return tokens * sizeof(int32_t);
}

static size_t no_page_bytes(const Layer *layer, const Device *device) {
    (void)layer;
    (void)device;
    return 0;
}

static uint32_t no_pages(const Layer *layer, uint32_t tokens) {
    (void)layer;
    (void)tokens;
    return 0;
}

static bool reserve(const Layer *layer, void *state, StateMemory *memory, uint32_t tokens) {
    (void)layer;
    (void)state;
    (void)memory;
    (void)tokens;
    return true;
}

static void save(const Layer *layer, const void *state, Device *device, uint32_t tokens, void *to) {
    (void)device;
    memcpy(to, state, token_bytes(layer, tokens));
}

static void restore(const Layer *layer, void *state, Device *device, uint32_t tokens, const void *from) {
    (void)device;
    memcpy(state, from, token_bytes(layer, tokens));
}

/* ---- The constants ---- */

static bool is_prime(uint64_t number) {
    for (uint64_t divisor = 2; divisor * divisor <= number; divisor++)
        if (number % divisor == 0)
            return false;
    return number > 1;
}

uint64_t ngram_prime_sizes(uint64_t least, uint32_t heads, uint32_t number, int64_t *sizes) {
    uint64_t rows = 0;
    uint64_t size = least;
    for (uint32_t head = 0; head < (number + 1) * heads; head++, size++) {
        while (!is_prime(size))
            size++;
        if (head < number * heads)
            continue;
        sizes[head - number * heads] = (int64_t)size;
        rows += size;
    }
    return rows;
}

void ngram_hash_set_rows(NgramHash *hash, NetworkBuilder *builder, uint64_t rows) {
    if (rows == 0 || rows > UINT32_MAX)
        builder_fail(builder, STATUS_UNSUPPORTED, "its n-gram table must have from 1 to %u rows", UINT32_MAX);
    hash->rows = (uint32_t)rows;
}

static void copy_integers(const void *context, const Matrix *stored, void *to) {
    (void)context;
    memcpy(to, stored->planes[PLANE_CODES].data, stored->columns * sizeof(int32_t));
}

static void widen_integers(const void *context, const Matrix *stored, void *to) {
    (void)context;
    for (size_t i = 0; i < stored->columns; i++) {
        int32_t narrow;
        memcpy(&narrow, stored->planes[PLANE_CODES].data + i * sizeof narrow, sizeof narrow);
        ((int64_t *)to)[i] = narrow;
    }
}

static void read_stored_constants(NetworkBuilder *builder, const char *name, uint32_t count,
                                  const void **values) {
    StoredMatrix stored = weights_integers(builder, name, 1, count);
    weights_keep(builder, (Resident){.stored = stored,
                                     .host = values,
                                     .host_bytes = count * sizeof(int64_t),
                                     .derive = stored.columns == count ? widen_integers : copy_integers});
}

/* The list has `count` numbers for each table. */
static void read_listed_constants(NetworkBuilder *builder, const char *key, uint32_t count, uint32_t number,
                                  const void **values) {
    const json_t *list = config_value(builder, key);
    int64_t *numbers = builder_allocate(builder, count * sizeof *numbers);
    for (uint32_t i = 0; numbers && i < count; i++) {
        const json_t *entry = json_array_get(list, number * count + i);
        if (!json_is_integer(entry))
            builder_fail(builder, STATUS_DAMAGED, "%s in its metadata must list %u whole numbers", key,
                         (number + 1) * count);
        numbers[i] = json_integer_value(entry);
    }
    *values = numbers;
}

void ngram_hash_read_gguf(NgramHash *hash, NetworkBuilder *builder, uint32_t number) {
    const Tensor *table = source_tensor(builder->source, GGUF_NGRAM_TABLE ".weight");
    ngram_hash_set_rows(hash, builder, table && table->rank > 0 ? table->shape[0] : 1);
    read_listed_constants(builder, "ple.layer_multipliers", hash->longest, number, &hash->multipliers);
    read_listed_constants(builder, "ple.head_offsets", hash->heads, number, &hash->offsets);
    read_listed_constants(builder, "ple.head_vocab_sizes", hash->heads, number, &hash->sizes);
}

static void read_checkpoint(NgramHash *hash, NetworkBuilder *builder, uint32_t number) {
    int64_t sizes[MAX_NGRAM_HEADS];
    uint64_t rows = ngram_prime_sizes(config_count_or(builder, "ngram_vocab_size_base", 20000000),
                                      hash->heads, number, sizes);
    ngram_hash_set_rows(hash, builder,
                        round_up(rows, config_count_or(builder, "make_ngram_vocab_size_divisible_by", 128)));
    read_stored_constants(builder, "ple.ple_embedding.layer_multipliers", hash->longest, &hash->multipliers);
    read_stored_constants(builder, "ple.ple_embedding.ngram_heads_offsets", hash->heads, &hash->offsets);
    read_stored_constants(builder, "ple.ple_embedding.ngram_heads_vocab_sizes", hash->heads, &hash->sizes);
}

/* If the config lists several end tokens, the first one counts. */
static int32_t read_end_token(NetworkBuilder *builder) {
    const json_t *value = config_value(builder, "eos_token_id|ple.eos_token_id");
    value = json_is_array(value) ? json_array_get(value, 0) : value;
    json_int_t token = json_is_integer(value) ? json_integer_value(value) : -1;
    if (token < 0 || token > INT32_MAX)
        builder_fail(builder, STATUS_DAMAGED, "its n-grams need a token id in eos_token_id");
    return (int32_t)token;
}

NgramHash *ngram_hash_allocate(NetworkBuilder *builder, uint32_t longest, uint32_t heads_per_length) {
    static const StateKind kind = {.bytes = token_bytes,
                                   .page_bytes = no_page_bytes,
                                   .page_count = no_pages,
                                   .reserve = reserve,
                                   .saved_bytes = token_bytes,
                                   .save = save,
                                   .restore = restore};
    if (longest < 2 || longest > MAX_NGRAM || heads_per_length > MAX_NGRAM_HEADS / (longest - 1))
        builder_fail(
            builder, STATUS_UNSUPPORTED,
            "ngram_size %u with heads_per_ngram %u is not supported, only 2 to %d with %d heads in all",
            longest, heads_per_length, MAX_NGRAM, MAX_NGRAM_HEADS);
    NgramHash *hash = builder_allocate(builder, sizeof *hash);
    if (!hash)
        return NULL;
    *hash = (NgramHash){.layer = {.state = &kind},
                        .longest = longest,
                        .heads_per_length = heads_per_length,
                        .heads = (longest - 1) * heads_per_length,
                        .end_token = -1};
    builder_add_state(builder, &hash->layer);
    return hash;
}

const NgramHash *ngram_hash_create(NetworkBuilder *builder, uint32_t number) {
    uint32_t longest = config_count_or(builder, "ngram_size|ple.ngram_size", 3);
    NgramHash *hash = ngram_hash_allocate(builder, longest,
                                          config_count_or(builder, "heads_per_ngram|ple.heads_per_ngram", 8));
    if (!hash)
        return NULL;
    hash->end_token = read_end_token(builder);
    hash->padding = hash->end_token;
    if (builder_reads_gguf(builder))
        ngram_hash_read_gguf(hash, builder, number);
    else
        read_checkpoint(hash, builder, number);
    return hash;
}

/* ---- Hashing ---- */

bool ngram_hash_is_sound(const NgramHash *hash) {
    const int64_t *offsets = hash->offsets;
    const int64_t *sizes = hash->sizes;
    for (size_t head = 0; head < hash->heads; head++)
        if (offsets[head] < 0 || sizes[head] <= 0 || sizes[head] > hash->rows - offsets[head])
            return false;
    return true;
}

/* A saved session may be damaged, so its tokens are not trusted to lie within the map. */
static uint64_t hashed_number(const NgramHash *hash, uint32_t vocab_size, int32_t token) {
    if (!hash->token_map)
        return (uint64_t)token;
    return (uint64_t)((uint32_t)token < vocab_size ? hash->token_map[token] : hash->padding);
}

/* Writes a row for each head. Tokens before the start of the text, or before an end token, count as padding.
 */
static void hash_token(const NgramHash *hash, uint32_t vocab_size, const int32_t *tokens, uint32_t position,
                       uint32_t *rows) {
    const int64_t *multipliers = hash->multipliers;
    const int64_t *offsets = hash->offsets;
    const int64_t *sizes = hash->sizes;
    uint64_t mixed = hashed_number(hash, vocab_size, tokens[position]) * (uint64_t)multipliers[0];
    bool ended = false;
    for (uint32_t back = 1, head = 0; back < hash->longest; back++) {
        ended = ended || back > position || tokens[position - back] == hash->end_token;
        uint64_t number =
            ended ? (uint64_t)hash->padding : hashed_number(hash, vocab_size, tokens[position - back]);
        mixed ^= number * (uint64_t)multipliers[back];
        for (; head < back * hash->heads_per_length; head++) {
            int64_t rest = (int64_t)mixed % sizes[head];
            rows[head] = (uint32_t)(offsets[head] + (rest < 0 ? rest + sizes[head] : rest));
        }
    }
}

void ngram_hash_rows(const NgramHash *hash, const Pass *pass, uint32_t *rows) {
    for (uint32_t s = 0; s < pass->request.sequence_count; s++) {
        const Sequence *sequence = &pass->request.sequences[s];
        int32_t *tokens = sequence->states[hash->layer.state_index];
        memcpy(tokens + sequence->position, pass->request.tokens + sequence->first_row,
               sequence->rows * sizeof *tokens);
        for (uint32_t i = 0; i < sequence->rows; i++)
            hash_token(hash, pass->resources.network->vocab_size, tokens, sequence->position + i,
                       rows + (size_t)(sequence->first_row + i) * hash->heads);
    }
}
