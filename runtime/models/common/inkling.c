#include "runtime/models/common/inkling.h"

#include <stdio.h>

#include "runtime/layers/message_gate.h"
#include "runtime/layers/residual.h"

static StoredMatrix one_row(const NetworkBuilder *builder, StoredMatrix matrix, uint32_t row) {
    return builder_ok(builder) ? stored_matrix_rows(&matrix, row, 1) : matrix;
}

static StoredMatrix find_outside_layers(NetworkBuilder *builder, const char *names, uint32_t rows,
                                        uint32_t columns) {
    int layer = builder->layer;
    builder->layer = NO_LAYER;
    StoredMatrix matrix = weights_stored(builder, names, rows, columns);
    builder->layer = layer;
    return matrix;
}

/* Published checkpoints keep the layers' queries in numbered lists outside the layers. */
static StoredMatrix find_queries(NetworkBuilder *builder, const char *names, const char *list, int index,
                                 uint32_t rows, uint32_t width) {
    if (builder_reads_gguf(builder) || weights_exist(builder, names))
        return weights_stored(builder, names, rows, width);
    char name[64];
    snprintf(name, sizeof name, "model.attn_res.%s.%d", list, index);
    return find_outside_layers(builder, name, rows, width);
}

/* A sliding layer has one mix for all of attention's inputs. The first layer has only the embedding to read.
 */
static void create_mixes(NetworkBuilder *builder, const BlockSpec *spec, bool slides,
                         const Layer *mixes[INKLING_INPUTS]) {
    int layer = builder->layer;
    uint32_t count = slides || layer == 0 ? 1 : ATTENTION_INPUTS;
    if (layer == 0) {
        mixes[0] = block_embedding_create(builder);
    } else {
        StoredMatrix queries = find_queries(builder, "attn_res_query|attention_input.query", "attn_queries",
                                            layer - 1, count, spec->width);
        for (uint32_t i = 0; i < count; i++)
            mixes[i] = block_mix_create(builder, spec, blocks_of_layers(spec, (uint32_t)layer),
                                        one_row(builder, queries, i), NULL);
    }
    for (uint32_t i = count; i < ATTENTION_INPUTS; i++)
        mixes[i] = mixes[0];
    StoredMatrix query =
        find_queries(builder, "ffn_res_query|mlp_input.query", "mlp_queries", layer, 1, spec->width);
    mixes[INPUT_OF_EXPERTS] =
        block_mix_create(builder, spec, blocks_of_layers(spec, (uint32_t)layer + 1), query, NULL);
}

static void create_norms(NetworkBuilder *builder, const Decoder *decoder, bool slides,
                         const Norm *norms[INKLING_INPUTS]) {
    static const char *const own_names[ATTENTION_INPUTS] = {"attn_q_inp_norm|q_input_norm|q_input_layernorm",
                                                            "attn_k_inp_norm|k_input_norm|k_input_layernorm",
                                                            "attn_v_inp_norm|v_input_norm|v_input_layernorm"};
    const Norm *shared =
        slides ? decoder_norm(builder, decoder, "attn_norm|attn_norm|input_layernorm") : NULL;
    for (size_t i = 0; i < ATTENTION_INPUTS; i++)
        norms[i] = slides ? shared : decoder_norm(builder, decoder, own_names[i]);
    norms[INPUT_OF_EXPERTS] = decoder_norm(builder, decoder, "ffn_norm|mlp_norm|post_attention_layernorm");
}

/* A GGUF has a layer's four queries in one tensor. A checkpoint has two tensors for the whole core, each with
 * two rows for a layer: one for attention's queries and the experts, and one for the keys and the values. */
static StoredMatrix find_message_query(NetworkBuilder *builder, const Inkling *family, uint32_t input) {
    uint32_t width = family->blocks.width;
    if (builder_reads_gguf(builder))
        return one_row(builder, weights_stored(builder, "loop_msg_query", INKLING_INPUTS, width), input);
    const char *names =
        input == INPUT_OF_KEYS || input == INPUT_OF_VALUES
            ? "loop_msg_query|model.middle_cycle_cross_pass_kv_queries|model.cross_pass_messages.kv_queries"
            : "loop_msg_query|model.middle_cycle_cross_pass_queries|model.cross_pass_messages.queries";
    uint32_t row = 2 * ((uint32_t)builder->layer - family->core_start);
    if (input == INPUT_OF_VALUES || input == INPUT_OF_EXPERTS)
        row++;
    return one_row(builder,
                   find_outside_layers(builder, names, 2 * (family->core_end - family->core_start), width),
                   row);
}

#define GATE_PART(gguf, published, saved, part)                                                              \
    "loop_" gguf "_ctrl_" part "|controllers." published "." part "_weight|" saved "_controller." part "_pr" \
    "oj"
#define GATE_NAMES(gguf, published, saved)                                                                   \
    {                                                                                                        \
        .down = GATE_PART(gguf, published, saved, "down"),                                                   \
        .gain = GATE_PART(gguf, published, saved, "gain"),                                                   \
        .forget = GATE_PART(gguf, published, saved, "forget")                                                \
    }

static const Layer *add_message(NetworkBuilder *builder, const Inkling *family, const Layer *mix,
                                uint32_t input) {
    static const MessageGateNames names[INKLING_INPUTS] = {
        GATE_NAMES("q", "attn", "q"), GATE_NAMES("k", "k", "k"), GATE_NAMES("v", "v", "v"),
        GATE_NAMES("ffn", "mlp", "mlp")};
    StoredMatrix query = find_message_query(builder, family, input);
    MessageGateSpec spec = {
        .names = &names[input],
        .width = family->blocks.width,
        .rank = family->gate_rank,
        .norm_epsilon = INKLING_MIX_EPSILON,
        .uses = family->loops - 1,
        .input = mix,
        .message = block_mix_create(builder, &family->blocks, family->previous_core, query, NULL)};
    return message_gate_create(builder, &spec);
}

void inkling_create_readers(NetworkBuilder *builder, const Decoder *decoder, bool slides,
                            InklingReaders *first, InklingReaders *later) {
    const Inkling *family = decoder->family;
    const Layer *mixes[INKLING_INPUTS];
    const Norm *norms[INKLING_INPUTS];
    create_mixes(builder, &family->blocks, slides, mixes);
    create_norms(builder, decoder, slides, norms);
    uint32_t layer = (uint32_t)builder->layer;
    for (uint32_t i = 0; i < INKLING_INPUTS; i++) {
        bool repeats_first = slides && (i == INPUT_OF_KEYS || i == INPUT_OF_VALUES);
        first->of_input[i] =
            repeats_first ? first->of_input[0] : sandwich_create(builder, NULL, mixes[i], norms[i]);
        if (layer >= family->core_start && layer < family->core_end)
            later->of_input[i] =
                sandwich_create(builder, NULL, add_message(builder, family, mixes[i], i), norms[i]);
    }
}

const Layer *inkling_create_head_reader(NetworkBuilder *builder, const Decoder *decoder) {
    const BlockSpec *spec = &((const Inkling *)decoder->family)->blocks;
    StoredMatrix query = weights_stored(
        builder, "output_res_query|model.attn_res.output_query|model.final_input.query", 1, spec->width);
    const Layer *mix =
        block_mix_create(builder, spec, blocks_of_layers(spec, builder->network->layer_count), query, NULL);
    return sandwich_create(builder, NULL, mix, decoder_norm(builder, decoder, "output_norm|model.norm"));
}

/* The scale of an NVFP4 expert is its amax over this tensor. The kernels know only the usual divisor. */
static void check_divisor(NetworkBuilder *builder, const char *name) {
    if (!weights_exist(builder, name))
        return;
    StoredMatrix stored = weights_stored(builder, name, 1, 1);
    float divisor = 0;
    if (builder_ok(builder) && stored.type == TYPE_F32)
        builder->status = file_read(stored.planes[0].file, stored.planes[0].offset, &divisor, sizeof divisor);
    if (divisor != NVFP4_AMAX_DIVISOR)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "%s of layer %d is not %g in F32, the only divisor that is supported", name,
                     builder->layer, NVFP4_AMAX_DIVISOR);
}

void inkling_find_experts(NetworkBuilder *builder, MoeSpec *moe) {
    const char *bias = "exp_probs_b.bias|mlp.gate.bias|mlp.gate.e_score_correction_bias";
    if (config_flag_or(builder, "use_gate_bias", !builder_reads_gguf(builder)) ||
        weights_exist(builder, bias))
        moe->bias_names = bias;
    moe->expert_names.down = "ffn_down_exps|mlp.experts.w2_weight|mlp.experts.down_proj";
    if (builder_reads_gguf(builder) || weights_exist(builder, moe->expert_names.gate_up))
        return;
    moe->expert_names.alternating = "mlp.experts.w13_weight";
    moe->expert_names.never_transposed = true;
    check_divisor(builder, "mlp.experts.w13_weight_outer_scale_denominator");
    check_divisor(builder, "mlp.experts.w2_weight_outer_scale_denominator");
}
