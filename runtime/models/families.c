#include "runtime/models/families.h"

#include <stdio.h>
#include <string.h>

typedef struct {
    const char *model_type;        /* in config.json, and the family's name */
    const char *gguf_architecture; /* several families may share one */
    bool has_experts;              /* which then tells them apart */
    void (*build)(Builder *builder);
} Family;

static const Family families[] = {
    {"granitemoe", "granitemoe", true, build_granitemoe},
    {"llama", "llama", false, build_llama},
    {"mixtral", "llama", true, build_mixtral},
    {"olmoe", "olmoe", true, build_olmoe},
    {"qwen2_moe", "qwen2moe", true, build_qwen2_moe},
    {"qwen3_moe", "qwen3moe", true, build_qwen3_moe},
};

static const Family *find_family(Builder *builder) {
    bool gguf = builder_reads_gguf(builder), has_experts = config_count_or(builder, "expert_count", 0) > 0;
    const Family *found = NULL;
    for (const Family *family = families; family < families + COUNT_OF(families); family++)
        if (strcmp(builder->architecture, gguf ? family->gguf_architecture : family->model_type) == 0 &&
            (!found || family->has_experts == has_experts))
            found = family;
    return found;
}

static void refuse_architecture(Builder *builder) {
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

void family_build(Builder *builder) {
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
