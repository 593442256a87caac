#include "runtime/models/families.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *model_type;        /* in config.json, and the family's name */
    const char *gguf_architecture; /* several families may share one */
    void (*build)(NetworkBuilder *builder);
    const char *other_types; /* of wrappers and of their text models, each followed by a space */
    bool (*claims_gguf)(NetworkBuilder *builder); /* from another family that shares the architecture */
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
    {"deepseek_v2", "deepseek2", .build = build_deepseek_v2},
    {"deepseek_v3", "deepseek2", .build = build_deepseek_v3, "kimi_k2 kimi_k25 ", has_routing_bias},
    {"deepseek_v32", "deepseek32", .build = build_deepseek_v32},
    {"deepseek_v4", "deepseek4", .build = build_deepseek_v4},
    {"gemma4", "gemma4", .build = build_gemma4, "gemma4_text "},
    {"glm4_moe", "glm4moe", .build = build_glm4_moe},
    {"glm_moe_dsa", "glm-dsa", .build = build_glm_moe_dsa},
    {"gpt_oss", "gpt-oss", .build = build_gpt_oss},
    {"granitemoe", "granitemoe", .build = build_granitemoe},
    {"kimi_linear", "kimi-linear", .build = build_kimi_linear},
    {"llama", "llama", .build = build_llama},
    {"minimax_m2", "minimax-m2", .build = build_minimax_m2},
    {"mixtral", "llama", .build = build_mixtral, .claims_gguf = has_experts},
    {"muse_glimmer", "muse-glimmer", .build = build_muse_glimmer, "muse_glimmer_text "},
    {"olmoe", "olmoe", .build = build_olmoe},
    {"qwen2_moe", "qwen2moe", .build = build_qwen2_moe},
    {"qwen3_5_moe", "qwen35moe", .build = build_qwen3_5_moe, "qwen3_5_moe_text "},
    {"qwen3_moe", "qwen3moe", .build = build_qwen3_moe},
    {"qwen3_next", "qwen3next", .build = build_qwen3_next},
    {"qwen4_exp", "qwen4exp", .build = build_qwen4_exp, "qwen4_exp_text "},
    {"spark2_5", "spark2_5", .build = build_spark2_5},
};

static bool has_type(const Family *family, const char *type) {
    for (const char *other = family->other_types; other && *other; other = strchr(other, ' ') + 1)
        if (strcspn(other, " ") == strlen(type) && strncmp(other, type, strlen(type)) == 0)
            return true;
    return strcmp(type, family->model_type) == 0;
}

static const Family *find_family(NetworkBuilder *builder) {
    const Family *found = NULL;
    for (const Family *family = families; family < families + COUNT_OF(families); family++) {
        if (!builder_reads_gguf(builder) && has_type(family, builder->architecture))
            return family;
        if (builder_reads_gguf(builder) && strcmp(builder->architecture, family->gguf_architecture) == 0 &&
            (family->claims_gguf ? family->claims_gguf(builder) : !found))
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
    char names[512];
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

Status network_build(const ModelSource *source, KvType kv_type, Network **network) {
    NetworkBuilder builder = {.source = source,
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
    *network = builder_ok(&builder) ? builder.network : NULL;
    if (!*network)
        network_destroy(builder.network);
    return builder.status;
}
