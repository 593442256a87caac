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

static bool can_truncate(const Layer *layer, const void *state, uint32_t tokens) {
    (void)layer;
    (void)state;
    (void)tokens;
    return true;
}

/* ---- The constants ---- */

static bool is_prime(uint64_t number) {
    for (uint64_t divisor = 2; divisor * divisor <= number; divisor++)
        if (number % divisor == 0)
            return false;
    return number > 1;
}

/* Returns the rows of table `number`. The heads of all the tables, in order, have consecutive primes as their
 * sizes. */
static uint64_t rows_from_config(NetworkBuilder *builder, uint32_t heads, uint32_t number) {
    uint64_t rows = 0;
    uint64_t size = config_count_or(builder, "ngram_vocab_size_base", 20000000);
    for (uint32_t head = 0; builder_ok(builder) && head < (number + 1) * heads; head++, size++) {
        while (!is_prime(size))
            size++;
        if (head >= number * heads)
            rows += size;
    }
    return round_up(rows, config_count_or(builder, "make_ngram_vocab_size_divisible_by", 128));
}

static uint64_t rows_in_gguf(NetworkBuilder *builder) {
    const Tensor *table = source_tensor(builder->source, GGUF_NGRAM_TABLE ".weight");
    return table && table->rank > 0 ? table->shape[0] : 1;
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

static void read_listed_constants(NetworkBuilder *builder, const char *key, uint32_t count,
                                  const void **values) {
    const json_t *list = config_value(builder, key);
    int64_t *numbers = builder_allocate(builder, count * sizeof *numbers);
    for (size_t i = 0; numbers && i < count; i++) {
        if (!json_is_integer(json_array_get(list, i)))
            builder_fail(builder, STATUS_DAMAGED, "%s in its metadata must list %u whole numbers", key,
                         count);
        numbers[i] = json_integer_value(json_array_get(list, i));
    }
    *values = numbers;
}

static void read_constants(NetworkBuilder *builder, NgramHash *hash) {
    if (builder_reads_gguf(builder)) {
        read_listed_constants(builder, "ple.layer_multipliers", hash->longest, &hash->multipliers);
        read_listed_constants(builder, "ple.head_offsets", hash->heads, &hash->offsets);
        read_listed_constants(builder, "ple.head_vocab_sizes", hash->heads, &hash->sizes);
    } else {
        read_stored_constants(builder, "ple.ple_embedding.layer_multipliers", hash->longest,
                              &hash->multipliers);
        read_stored_constants(builder, "ple.ple_embedding.ngram_heads_offsets", hash->heads, &hash->offsets);
        read_stored_constants(builder, "ple.ple_embedding.ngram_heads_vocab_sizes", hash->heads,
                              &hash->sizes);
    }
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

const NgramHash *ngram_hash_create(NetworkBuilder *builder, uint32_t number) {
    static const StateKind kind = {.bytes = token_bytes,
                                   .page_bytes = no_page_bytes,
                                   .page_count = no_pages,
                                   .reserve = reserve,
                                   .saved_bytes = token_bytes,
                                   .save = save,
                                   .restore = restore,
                                   .can_truncate = can_truncate};
    uint32_t longest = config_count_or(builder, "ngram_size|ple.ngram_size", 3);
    uint32_t heads_per_length = config_count_or(builder, "heads_per_ngram|ple.heads_per_ngram", 8);
    if (longest < 2 || longest > MAX_NGRAM || heads_per_length > MAX_NGRAM_HEADS / (longest - 1))
        builder_fail(
            builder, STATUS_UNSUPPORTED,
            "ngram_size %u with heads_per_ngram %u is not supported, only 2 to %d with %d heads in all",
            longest, heads_per_length, MAX_NGRAM, MAX_NGRAM_HEADS);
    uint32_t heads = (longest - 1) * heads_per_length;
    uint64_t rows =
        builder_reads_gguf(builder) ? rows_in_gguf(builder) : rows_from_config(builder, heads, number);
    if (rows == 0 || rows > UINT32_MAX)
        builder_fail(builder, STATUS_UNSUPPORTED, "its n-gram table must have from 1 to %u rows", UINT32_MAX);
    NgramHash *hash = builder_allocate(builder, sizeof *hash);
    if (!hash)
        return NULL;
    *hash = (NgramHash){.layer = {.state = &kind},
                        .longest = longest,
                        .heads_per_length = heads_per_length,
                        .heads = heads,
                        .end_token = read_end_token(builder),
                        .rows = (uint32_t)rows};
    read_constants(builder, hash);
    builder_add_state(builder, &hash->layer);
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

/* Writes a row for each head. Tokens before the start of the text, or before an end token, count as end
 * tokens. */
static void hash_token(const NgramHash *hash, const int32_t *tokens, uint32_t position, uint32_t *rows) {
    const int64_t *multipliers = hash->multipliers;
    const int64_t *offsets = hash->offsets;
    const int64_t *sizes = hash->sizes;
    uint64_t mixed = (uint64_t)tokens[position] * (uint64_t)multipliers[0];
    bool ended = false;
    for (uint32_t back = 1, head = 0; back < hash->longest; back++) {
        ended = ended || back > position || tokens[position - back] == hash->end_token;
        mixed ^= (uint64_t)(ended ? hash->end_token : tokens[position - back]) * (uint64_t)multipliers[back];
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
            hash_token(hash, tokens, sequence->position + i,
                       rows + (size_t)(sequence->first_row + i) * hash->heads);
    }
}
