/* Inkling-2: attention with a relative-position bias, mostly in a window; experts in every layer; short
 * convolutions after both; and attention over earlier residuals.
 *
 * The looped models run their middle layers, the core, several times. Each loop starts afresh from the layers
 * before the core, with caches and states of its own. The previous loop's blocks reach it only as messages.
 */
#include <math.h>
#include <string.h>

#include "runtime/layers/recurrent/residual_convolution.h"
#include "runtime/models/common/inkling.h"
#include "runtime/models/families.h"

static bool layer_slides(NetworkBuilder *builder) {
    const char *kind = config_text_or(builder, "layer_types", NULL);
    if (kind) {
        if (strcmp(kind, "hybrid") != 0 && strcmp(kind, "hybrid_sliding") != 0)
            builder_fail(builder, STATUS_UNSUPPORTED,
                         "layers of the kind '%s' (layer_types) are not supported", kind);
        return strcmp(kind, "hybrid_sliding") == 0;
    }
    const json_t *listed = config_value(builder, "local_layer_ids");
    for (size_t i = 0; i < json_array_size(listed); i++)
        if (json_integer_value(json_array_get(listed, i)) == builder->layer)
            return true;
    return !json_is_array(listed) && decoder_layer_slides(builder, 6);
}

static RelativeAttentionSpec read_attention(NetworkBuilder *builder, const Decoder *decoder) {
    RelativeAttentionSpec spec = {.width = decoder->width, .norm_epsilon = decoder->norm_epsilon};
    spec.heads = config_count(builder, "num_attention_heads|attention.head_count");
    spec.kv_heads = config_count(builder, "num_key_value_heads|attention.head_count_kv");
    spec.head_size = config_count(builder, "head_dim|attention.key_length");
    spec.feature_size = config_count(builder, "d_rel|attention.relative_length");
    spec.taps = config_count(builder, "conv_kernel_size|sconv_kernel_size|shortconv.l_cache");
    spec.length_limit = config_real_or(builder, "qk_l2_clip_threshold|attention.qk_clip", sqrtf(512));
    spec.feature_limit = config_real_or(builder, "rel_l2_clip_threshold|attention.relative_clip", 8);
    spec.growth_start = config_count(builder, "log_scaling_n_floor|attention.log_scale_floor");
    if (spec.length_limit <= 0 || spec.feature_limit <= 0)
        builder_fail(builder, STATUS_DAMAGED,
                     "its qk_l2_clip_threshold and rel_l2_clip_threshold must be positive");
    if (layer_slides(builder)) {
        spec.heads = config_count_or(builder, "swa_num_attention_heads", spec.heads);
        spec.kv_heads = config_count_or(builder, "swa_num_key_value_heads", spec.kv_heads);
        spec.head_size = config_count_or(builder, "swa_head_dim|attention.key_length_swa", spec.head_size);
        spec.window = config_count(builder, "sliding_window_size|attention.sliding_window");
        spec.extent = spec.window;
    } else {
        spec.extent = config_count(builder, "rel_extent|attention.relative_extent");
        spec.growth = config_real_or(builder, "log_scaling_alpha|attention.log_scale_alpha", 0.1f);
        spec.dynamic_taps = true;
    }
    return spec;
}

/* Adds one run of the current layer, and returns its MoE layer. */
static const Layer *add_run(NetworkBuilder *builder, const Decoder *decoder, const InklingReaders *readers) {
    const Inkling *family = decoder->family;
    RelativeAttentionSpec spec = read_attention(builder, decoder);
    memcpy(spec.readers, readers->of_input, sizeof spec.readers);
    const Layer *attention = convolved_layer_create(
        builder, relative_attention_create(builder, &spec),
        "attn_post_conv|attn_sconv|post_attention_convolution.conv1d", decoder->width, spec.taps);
    builder_add_step(builder, block_step_create(builder, &family->blocks, NULL, attention));

    MoeSpec moe = decoder->moe;
    moe.from_stream = readers->of_input[INPUT_OF_EXPERTS];
    moe.first_run = family->first_runs[builder->layer].experts;
    inkling_find_experts(builder, &moe);
    const Layer *experts = moe_create(builder, &moe);
    const Layer *convolved = convolved_layer_create(
        builder, experts, "ffn_post_conv|mlp_sconv|post_mlp_convolution.conv1d", decoder->width, spec.taps);
    builder_add_step(builder, block_step_create(builder, &family->blocks, moe.from_stream, convolved));
    return experts;
}

/* Adds the loops after the first. It leaves the builder at the core's last layer. */
static void repeat_core(NetworkBuilder *builder, const Decoder *decoder) {
    Inkling *family = decoder->family;
    for (uint32_t loop = 1; loop < family->loops && builder_ok(builder); loop++) {
        builder->layer = (int)family->core_start;
        builder_add_step(
            builder, block_move_create(builder, &family->blocks, family->core, family->previous_core.first));
        for (uint32_t layer = family->core_start; layer < family->core_end; layer++) {
            builder->layer = (int)layer;
            WeightsMark start = weights_mark(builder);
            add_run(builder, decoder, &family->first_runs[layer].later_readers);
            weights_share(builder, start, family->first_runs[layer].end);
        }
    }
}

static void add_layer(NetworkBuilder *builder, const Decoder *decoder) {
    Inkling *family = decoder->family;
    InklingFirstRun *run = &family->first_runs[builder->layer];
    InklingReaders readers;
    inkling_create_readers(builder, decoder, layer_slides(builder), &readers, &run->later_readers);
    run->experts = add_run(builder, decoder, &readers);
    run->end = weights_mark(builder);
    if ((uint32_t)builder->layer + 1 == family->core_end)
        repeat_core(builder, decoder);
}

static void read_loop(NetworkBuilder *builder, Inkling *family) {
    uint32_t layers = builder->network->layer_count;
    uint32_t block = family->blocks.layers_per_block;
    uint32_t start = config_count(builder, "loop_config.core_start|loop.start");
    uint32_t end = config_count(builder, "loop_config.core_end|loop.end");
    if (start >= end || end > layers || start % block != 0 || end % block != 0) {
        builder_fail(builder, STATUS_DAMAGED,
                     "its loop from layer %u to before %u is not whole blocks of %u among its %u layers",
                     start, end, block, layers);
        return;
    }
    family->core_start = start;
    family->core_end = end;
    /* A model with is_varloop was trained for several numbers of loops, and runs with the one that it states.
     */
    family->loops = config_count(builder, "loop_config.num_passes|loop.count");
    family->gate_rank = config_count(builder, "loop_config.gate_rank|loop.gate_rank");
    /* Every layer has experts, so the cache numbers those before the loop as the model does. */
    builder->network->moe.loop =
        (LayerLoop){.first = start, .length = end - start, .repeats = family->loops - 1};
    family->core = (BlockRange){blocks_of_layers(&family->blocks, start).count, (end - start) / block};
    family->previous_core = (BlockRange){blocks_of_layers(&family->blocks, layers).count, family->core.count};
}

static void read_experts(NetworkBuilder *builder, Decoder *decoder) {
    config_refuse(builder, "n_shared_experts");
    if (strcmp(config_text_or(builder, "scoring_func", "sigmoid"), "sigmoid") != 0)
        config_refuse(builder, "scoring_func");
    decoder_read_experts(builder, decoder, true);
    MoeSpec *moe = &decoder->moe;
    moe->activation = mlp_read_situ(builder, "mlp_gate_softcap|activation.situ_beta",
                                    "mlp_up_softcap|activation.situ_linear_beta");
    moe->router.scoring = SCORE_SIGMOID;
    if (!builder_reads_gguf(builder))
        moe->router.scale = config_real_or(builder, "route_scale", 8);
}

static void build(NetworkBuilder *builder, bool loops) {
    config_refuse(builder, "q_bias");
    config_refuse(builder, "o_bias");
    if (!config_flag_or(builder, "use_value_norm_no_gamma", true) ||
        !config_flag_or(builder, "attn_res_normalize_values", true))
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "a model without use_value_norm_no_gamma or attn_res_normalize_values is not supported");
    uint32_t context = config_count_or(builder, "model_max_length", 1 << 20);
    Decoder decoder = decoder_read(
        builder, (DecoderDefaults){.norm_epsilon = 1e-6f, .context = context, .own_attention = true});
    Network *network = builder->network;
    uint32_t padded = network->vocab_size;
    network->vocab_size = config_count_or(builder, "unpadded_vocab_size|vocab_size_unpadded", padded);
    if (network->vocab_size > padded)
        builder_fail(builder, STATUS_DAMAGED, "its unpadded_vocab_size is more than its %u embeddings",
                     padded);
    decoder.logit_cap =
        config_real_or(builder, "final_logit_softcapping", builder_reads_gguf(builder) ? 0 : 30);
    decoder.norms_embeddings = true;
    decoder.embedding_norm_names = "token_embd_norm|model.embed_norm|model.embed_tokens.embed_norm";
    read_experts(builder, &decoder);

    Inkling family = {.blocks = {.width = decoder.width,
                                 .layers_per_block =
                                     config_count(builder, "n_layers_per_attn_res_block|attn_res.block_size"),
                                 .epsilon = INKLING_MIX_EPSILON,
                                 .scale = 1 / sqrtf((float)decoder.width),
                                 .normalises_values = true}};
    if (loops)
        read_loop(builder, &family);
    else
        config_refuse(builder, "loop_config");
    blocks_widen_stream(builder, &family.blocks, family.previous_core.count);
    decoder.family = &family;
    decoder.add_layer = add_layer;
    decoder_build_blocks(builder, &decoder, inkling_create_head_reader(builder, &decoder));
}

void build_inkling2(NetworkBuilder *builder) {
    build(builder, false);
}

void build_inkling2_loop(NetworkBuilder *builder) {
    build(builder, true);
}
