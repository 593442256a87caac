#include "runtime/models/families.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *model_type;        /* in config.json, and the family's name */
    const char *gguf_architecture; /* several families may share one */
    void (*build)(NetworkBuilder *builder);
    /* Other values of model_type, for multimodal wrappers and their text models. A space follows each. */
    const char *other_types;
    /* Where families share a GGUF architecture, this returns whether a file is of this one. It may be NULL.
     */
    bool (*claims_gguf)(NetworkBuilder *builder);
    const char *other_architecture; /* of a GGUF; or NULL */
} Family;

static bool has_experts(NetworkBuilder *builder) {
    return config_count_or(builder, "expert_count", 0) > 0;
}

static bool has_routing_bias(NetworkBuilder *builder) {
    char name[48];
    snprintf(name, sizeof name, "blk.%u.exp_probs_b.bias",
             config_count_or(builder, "leading_dense_block_count", 0));
    return weights_exist(builder, name);
}

static const Family families[] = {
    {.model_type = "deepseek_v2", .gguf_architecture = "deepseek2", .build = build_deepseek_v2},
    {.model_type = "deepseek_v3",
     .gguf_architecture = "deepseek2",
     .build = build_deepseek_v3,
     .other_types = "kimi_k2 kimi_k25 glm4_moe_lite ",
     .claims_gguf = has_routing_bias},
    {.model_type = "deepseek_v32", .gguf_architecture = "deepseek32", .build = build_deepseek_v32},
    {.model_type = "deepseek_v4", .gguf_architecture = "deepseek4", .build = build_deepseek_v4},
    {.model_type = "deepseek_v41",
     .gguf_architecture = "deepseek41",
     .build = build_deepseek_v41,
     .other_types = "deepseek_v41_text "},
    {.model_type = "gemma4",
     .gguf_architecture = "gemma4",
     .build = build_gemma4,
     .other_types = "gemma4_text "},
    {.model_type = "glm4_moe", .gguf_architecture = "glm4moe", .build = build_glm4_moe},
    {.model_type = "glm5_next",
     .gguf_architecture = "glm5-next",
     .build = build_glm5_next,
     .other_types = "glm5_next_text "},
    {.model_type = "glm_moe_dsa", .gguf_architecture = "glm-dsa", .build = build_glm_moe_dsa},
    {.model_type = "gpt_oss", .gguf_architecture = "gpt-oss", .build = build_gpt_oss},
    {.model_type = "granitemoe", .gguf_architecture = "granitemoe", .build = build_granitemoe},
    {.model_type = "granitemoehybrid", .gguf_architecture = "granitehybrid", .build = build_granitemoehybrid},
    {.model_type = "inkling2",
     .gguf_architecture = "inkling2",
     .build = build_inkling2,
     .other_types = "inkling2_text "},
    {.model_type = "inkling2_loop",
     .gguf_architecture = "inkling2_loop",
     .build = build_inkling2_loop,
     .other_types = "inkling2_loop_text "},
    {.model_type = "kimi_k3", .gguf_architecture = "kimi-k3", .build = build_kimi_k3},
    {.model_type = "kimi_linear", .gguf_architecture = "kimi-linear", .build = build_kimi_linear},
    {.model_type = "llama", .gguf_architecture = "llama", .build = build_llama},
    {.model_type = "mimo_v2_flash",
     .gguf_architecture = "mimo2",
     .build = build_mimo_v2,
     .other_types = "mimo_v2 "},
    {.model_type = "minimax_m2", .gguf_architecture = "minimax-m2", .build = build_minimax_m2},
    {.model_type = "minimax_m3_vl",
     .gguf_architecture = "minimax-m3",
     .build = build_minimax_m3,
     .other_types = "minimax_m3_vl_text "},
    {.model_type = "mixtral",
     .gguf_architecture = "llama",
     .build = build_mixtral,
     .claims_gguf = has_experts},
    {.model_type = "muse_glimmer",
     .gguf_architecture = "muse-glimmer",
     .build = build_muse_glimmer,
     .other_types = "muse_glimmer_text "},
    {.model_type = "nemotron_h",
     .gguf_architecture = "nemotron_h",
     .build = build_nemotron_h,
     .other_architecture = "nemotron_h_moe"},
    {.model_type = "olmoe", .gguf_architecture = "olmoe", .build = build_olmoe},
    {.model_type = "qwen2_moe", .gguf_architecture = "qwen2moe", .build = build_qwen2_moe},
    {.model_type = "qwen3", .gguf_architecture = "qwen3", .build = build_qwen3},
    {.model_type = "qwen3_5",
     .gguf_architecture = "qwen35",
     .build = build_qwen3_5,
     .other_types = "qwen3_5_text "},
    {.model_type = "qwen3_5_moe",
     .gguf_architecture = "qwen35moe",
     .build = build_qwen3_5_moe,
     .other_types = "qwen3_5_moe_text "},
    {.model_type = "qwen3_moe", .gguf_architecture = "qwen3moe", .build = build_qwen3_moe},
    {.model_type = "qwen3_next", .gguf_architecture = "qwen3next", .build = build_qwen3_next},
    {.model_type = "qwen4_exp",
     .gguf_architecture = "qwen4exp",
     .build = build_qwen4_exp,
     .other_types = "qwen4_exp_text "},
    {.model_type = "spark2_5", .gguf_architecture = "spark2_5", .build = build_spark2_5},
};

static bool has_type(const Family *family, const char *type) {
    for (const char *other = family->other_types; other && *other; other = strchr(other, ' ') + 1)
        if (strcspn(other, " ") == strlen(type) && strncmp(other, type, strlen(type)) == 0)
            return true;
    return strcmp(type, family->model_type) == 0;
}

static bool has_architecture(const Family *family, const char *architecture) {
    return strcmp(architecture, family->gguf_architecture) == 0 ||
           (family->other_architecture && strcmp(architecture, family->other_architecture) == 0);
}

static const Family *find_family(NetworkBuilder *builder) {
    const Family *found = NULL;
    for (const Family *family = families; family < families + COUNT_OF(families); family++) {
        if (!builder_reads_gguf(builder) && has_type(family, builder->architecture))
            return family;
        if (!builder_reads_gguf(builder) || !has_architecture(family, builder->architecture))
            continue;
        /* A family that claims the file wins over the first that has its architecture. */
        if (family->claims_gguf ? family->claims_gguf(builder) : !found)
            found = family;
    }
    return found;
}

static void refuse_architecture(NetworkBuilder *builder) {
    if (strcmp(builder->architecture, "clip") == 0) {
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "this is a vision projector; name the language model's file instead");
        return;
    }
    char names[COUNT_OF(families) * 32];
    size_t length = 0;
    for (size_t i = 0; i < COUNT_OF(families); i++)
        length += (size_t)snprintf(names + length, sizeof names - length, "%s%s", i ? ", " : "",
                                   families[i].model_type);
    builder_fail(builder, STATUS_UNSUPPORTED, "the architecture '%s' is not supported; these are: %s",
                 builder->architecture, names);
}

static void family_build(NetworkBuilder *builder) {
    const char *key = builder_reads_gguf(builder) ? "general.architecture" : "model_type";
    builder->architecture = json_string_value(json_object_get(builder->source->config, key));
    weights_refuse_draft_head(builder);
    if (!builder_ok(builder))
        return;
    if (!builder->architecture) {
        builder_fail(builder, STATUS_DAMAGED, "its config has no %s, so its family is unknown", key);
        return;
    }
    const Family *family = find_family(builder);
    if (!family) {
        refuse_architecture(builder);
        return;
    }
    builder->network->family = family->model_type;
    family->build(builder);
}

/* A tensor that nothing reads belongs to a variant that would give wrong answers here. */
static void refuse_unused_tensors(NetworkBuilder *builder) {
    for (size_t i = 0; i < builder->source->tensor_count; i++) {
        const char *name = builder->source->tensors[i].name;
        if (!builder->used[i] && !strstr(name, "rotary_emb.inv_freq"))
            builder_fail(
                builder, STATUS_UNSUPPORTED,
                "the tensor %s has no place in a %s model of this config; this variant is not supported",
                name, builder->network->family);
    }
}

static Status build(const ModelSource *source, const ModelSource *draft_source, KvType kv_type,
                    Network **network, bool *draft_head_failed) {
    NetworkBuilder builder = {.source = source,
                              .draft_source = draft_source,
                              .network = calloc(1, sizeof(Network)),
                              .kv_type = kv_type,
                              .layer = NO_LAYER,
                              .used = calloc(source->tensor_count + 1, sizeof(bool))};
    if (!builder.network || !builder.used) {
        builder.status = FAIL_NO_MEMORY();
    } else {
        builder.network->kv_type = kv_type;
        weights_find_language_model(&builder);
        family_build(&builder);
        refuse_unused_tensors(&builder);
    }
    free(builder.used);
    *draft_head_failed = builder.draft_head_failed;
    *network = builder_ok(&builder) ? builder.network : NULL;
    if (!*network)
        network_destroy(builder.network);
    return builder.status;
}

Status network_build(const ModelSource *source, const ModelSource *draft_source, KvType kv_type,
                     Network **network) {
    bool draft_head_failed;
    Status status = build(source, draft_source, kv_type, network, &draft_head_failed);
    if (!draft_head_failed || status == STATUS_NO_MEMORY)
        return status;
    char cause[1024];
    snprintf(cause, sizeof cause, "%s", error_message());
    TRY(build(source, NULL, kv_type, network, &draft_head_failed));
    report_note("the MTP head is not used: %s", cause);
    return STATUS_OK;
}
