/* Writes the model that the demo runs when it cannot download one: a small qwen3moe GGUF with a byte
 * vocabulary. It is wired, not trained, to answer each byte with the next: "abc" goes on "defg".
 *
 * The hidden state is one-hot and attention adds nothing. Each layer routes a byte to two experts, and both
 * move it by that layer's step, so the text comes out right only if the right experts are read. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"

enum {
    HIDDEN = 256,
    VOCABULARY = 257,
    END_TOKEN = 256,
    HEADS = 2,
    HEAD_SIZE = 32,
    ATTENTION = HEADS * HEAD_SIZE
};
enum { LAYERS = 3, EXPERTS = 16, TOP_K = 2, EXPERT_WIDTH = HIDDEN * TOP_K / EXPERTS };
enum {
    GGUF_UINT32 = 4,
    GGUF_INT32 = 5,
    GGUF_FLOAT32 = 6,
    GGUF_STRING = 8,
    GGUF_ARRAY = 9,
    GGUF_ALIGNMENT = 32
};
enum { TOKEN_NORMAL = 1, TOKEN_CONTROL = 3, TENSOR_F32 = 0 };

/* They add up to 1. */
static const int steps[LAYERS] = {5, -7, 3};

typedef struct {
    int layer, expert, row, column;
} DemoPlace;

typedef struct {
    const char *name;
    int rank, shape[3]; /* columns, rows, experts */
    float (*value)(DemoPlace at);
} TensorPlan;

/* Expert e serves the bytes that are e or e + 1 modulo EXPERTS, with one neuron for each. */
static int neuron_byte(int expert, int neuron) {
    return (neuron / TOP_K * EXPERTS + expert + neuron % TOP_K) % HIDDEN;
}

static float zero(DemoPlace at) {
    (void)at;
    return 0;
}

static float one(DemoPlace at) {
    (void)at;
    return 1;
}

static float identity(DemoPlace at) {
    return at.row == at.column;
}

static float router(DemoPlace at) {
    return (at.column - at.row + EXPERTS) % EXPERTS < TOP_K;
}

static float gate(DemoPlace at) {
    return at.column == neuron_byte(at.expert, at.row);
}

/* The norm scales a one-hot vector by 16, and SiLU leaves 16 almost as it is, so a neuron gives 1. */
static float up(DemoPlace at) {
    return gate(at) / HIDDEN;
}

static float down(DemoPlace at) {
    int byte = neuron_byte(at.expert, at.column);
    return (float)((at.row == (byte + steps[at.layer] + HIDDEN) % HIDDEN) - (at.row == byte));
}

static const TensorPlan model_tensors[] = {
    {"token_embd", 2, {HIDDEN, VOCABULARY, 1}, identity},
    {"output_norm", 1, {HIDDEN, 1, 1}, one},
    {"output", 2, {HIDDEN, VOCABULARY, 1}, identity},
};

static const TensorPlan layer_tensors[] = {
    {"attn_norm", 1, {HIDDEN, 1, 1}, one},
    {"attn_q_norm", 1, {HEAD_SIZE, 1, 1}, one},
    {"attn_k_norm", 1, {HEAD_SIZE, 1, 1}, one},
    {"attn_q", 2, {HIDDEN, ATTENTION, 1}, zero},
    {"attn_k", 2, {HIDDEN, ATTENTION, 1}, zero},
    {"attn_v", 2, {HIDDEN, ATTENTION, 1}, zero},
    {"attn_output", 2, {ATTENTION, HIDDEN, 1}, zero},
    {"ffn_norm", 1, {HIDDEN, 1, 1}, one},
    {"ffn_gate_inp", 2, {HIDDEN, EXPERTS, 1}, router},
    {"ffn_gate_exps", 3, {HIDDEN, EXPERT_WIDTH, EXPERTS}, gate},
    {"ffn_up_exps", 3, {HIDDEN, EXPERT_WIDTH, EXPERTS}, up},
    {"ffn_down_exps", 3, {EXPERT_WIDTH, HIDDEN, EXPERTS}, down},
};

enum { TENSOR_COUNT = COUNT_OF(model_tensors) + LAYERS * COUNT_OF(layer_tensors) };

/* *layer is -1 for a tensor outside the layers. */
static const TensorPlan *tensor_at(size_t index, int *layer) {
    *layer = -1;
    if (index < COUNT_OF(model_tensors))
        return &model_tensors[index];
    index -= COUNT_OF(model_tensors);
    *layer = (int)(index / COUNT_OF(layer_tensors));
    return &layer_tensors[index % COUNT_OF(layer_tensors)];
}

static void put_u32(FILE *out, uint32_t value) {
    fwrite(&value, sizeof value, 1, out);
}

static void put_u64(FILE *out, uint64_t value) {
    fwrite(&value, sizeof value, 1, out);
}

static void put_float(FILE *out, float value) {
    fwrite(&value, sizeof value, 1, out);
}

static void put_string(FILE *out, const char *text) {
    put_u64(out, strlen(text));
    fputs(text, out);
}

static void put_key(FILE *out, uint64_t *key_count, const char *key, uint32_t type) {
    ++*key_count;
    put_string(out, key);
    put_u32(out, type);
}

static void put_array_key(FILE *out, uint64_t *key_count, const char *key, uint32_t type, uint64_t length) {
    put_key(out, key_count, key, GGUF_ARRAY);
    put_u32(out, type);
    put_u64(out, length);
}

static void put_vocabulary(FILE *out, uint64_t *key_count) {
    put_array_key(out, key_count, "tokenizer.ggml.tokens", GGUF_STRING, VOCABULARY);
    /* Byte-level BPE spells the bytes that do not print as the code points from 256 up. */
    for (unsigned byte = 0, spare = 256; byte < 256; byte++) {
        unsigned code = (byte > 32 && byte < 127) || (byte > 160 && byte != 173) ? byte : spare++;
        put_string(out, code < 128 ? (char[]){(char)code, 0}
                                   : (char[]){(char)(0xc0 | code >> 6), (char)(0x80 | code % 64), 0});
    }
    put_string(out, "<|endoftext|>");
    put_array_key(out, key_count, "tokenizer.ggml.token_type", GGUF_INT32, VOCABULARY);
    for (int token = 0; token < VOCABULARY; token++)
        put_u32(out, token == END_TOKEN ? TOKEN_CONTROL : TOKEN_NORMAL);
    put_array_key(out, key_count, "tokenizer.ggml.merges", GGUF_STRING, 0);
}

/* Returns the number of keys. */
static uint64_t put_metadata(FILE *out) {
    static const char *const texts[][2] = {
        {"general.architecture", "qwen3moe"},
        {"general.name", "alphabet"},
        {"tokenizer.ggml.model", "gpt2"},
        {"tokenizer.ggml.pre", "qwen2"},
    };
    static const struct {
        const char *key;
        uint32_t value;
    } numbers[] = {
        {"qwen3moe.block_count", LAYERS},
        {"qwen3moe.context_length", 1024},
        {"qwen3moe.embedding_length", HIDDEN},
        {"qwen3moe.feed_forward_length", EXPERT_WIDTH},
        {"qwen3moe.attention.head_count", HEADS},
        {"qwen3moe.attention.head_count_kv", HEADS},
        {"qwen3moe.attention.key_length", HEAD_SIZE},
        {"qwen3moe.attention.value_length", HEAD_SIZE},
        {"qwen3moe.expert_count", EXPERTS},
        {"qwen3moe.expert_used_count", TOP_K},
        {"qwen3moe.expert_feed_forward_length", EXPERT_WIDTH},
        {"tokenizer.ggml.bos_token_id", END_TOKEN},
        {"tokenizer.ggml.eos_token_id", END_TOKEN},
    };
    uint64_t key_count = 0;
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        put_key(out, &key_count, texts[i][0], GGUF_STRING);
        put_string(out, texts[i][1]);
    }
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        put_key(out, &key_count, numbers[i].key, GGUF_UINT32);
        put_u32(out, numbers[i].value);
    }
    put_key(out, &key_count, "qwen3moe.attention.layer_norm_rms_epsilon", GGUF_FLOAT32);
    put_float(out, 1e-9f);
    put_key(out, &key_count, "qwen3moe.rope.freq_base", GGUF_FLOAT32);
    put_float(out, 1e4f);
    put_vocabulary(out, &key_count);
    return key_count;
}

/* Every row is a multiple of the alignment, so tensors need no padding between them. */
static void put_tensor_table(FILE *out) {
    uint64_t offset = 0;
    for (size_t i = 0; i < TENSOR_COUNT; i++) {
        int layer;
        const TensorPlan *plan = tensor_at(i, &layer);
        char name[64];
        int prefix = layer < 0 ? 0 : snprintf(name, sizeof name, "blk.%d.", layer);
        snprintf(name + prefix, sizeof name - (size_t)prefix, "%s.weight", plan->name);
        put_string(out, name);
        put_u32(out, (uint32_t)plan->rank);
        for (int axis = 0; axis < plan->rank; axis++)
            put_u64(out, (uint64_t)plan->shape[axis]);
        put_u32(out, TENSOR_F32);
        put_u64(out, offset);
        offset += sizeof(float) * plan->shape[0] * plan->shape[1] * plan->shape[2];
    }
}

static void put_tensor_data(FILE *out) {
    for (size_t i = 0; i < TENSOR_COUNT; i++) {
        DemoPlace at;
        const TensorPlan *plan = tensor_at(i, &at.layer);
        for (at.expert = 0; at.expert < plan->shape[2]; at.expert++)
            for (at.row = 0; at.row < plan->shape[1]; at.row++)
                for (at.column = 0; at.column < plan->shape[0]; at.column++)
                    put_float(out, plan->value(at));
    }
}

static void put_model(FILE *out) {
    fputs("GGUF", out);
    put_u32(out, 3);
    put_u64(out, TENSOR_COUNT);
    long key_count_at = ftell(out);
    put_u64(out, 0);
    uint64_t key_count = put_metadata(out);
    put_tensor_table(out);
    fseek(out, (long)round_up((uint64_t)ftell(out), GGUF_ALIGNMENT), SEEK_SET);
    put_tensor_data(out);
    fseek(out, key_count_at, SEEK_SET);
    put_u64(out, key_count);
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: demo-model OUT.gguf\n", stderr);
        return 2;
    }
    FILE *out = fopen(argv[1], "wb");
    if (out) {
        put_model(out);
        int failed = ferror(out);
        if (fclose(out) == 0 && !failed)
            return 0;
    }
    perror(argv[1]);
    return 1;
}
