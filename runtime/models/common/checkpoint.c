/* Finds the language model's tensors in a checkpoint, and skips those that are never run: vision and audio
 * towers, and layers for multi-token prediction. */
#include <stdlib.h>
#include <string.h>

#include "runtime/builder/builder.h"

static const char *const prefixes[] = {
    "model.", "model.language_model.", "language_model.model.", "model.llm.", "backbone.", ""};

/* These may follow "model." or "language_model.". */
static const char *const towers[] = {
    "visual.",           "vision_",       "embed_vision.",          "audio_tower.",
    "embed_audio.",      "mm_projector.", "multi_modal_projector.", "vision.",
    "aligner.",          "image_",        "patch_merge_mlp.",       "audio_encoder.",
    "speech_embeddings."};

/* Ollama's GGUFs keep these beside the language model: vision, audio, their projector, and prediction. */
static const char *const gguf_extras[] = {"v.", "vision_tower.", "a.", "mm.", "mtp."};

/* Parts of the names of draft heads' architectures, in a GGUF or in config.json. */
static const char *const draft_architectures[] = {"eagle3",     "ForCausalLMEagle", "dflash", "dspark",
                                                  "-assistant", "_assistant",       "_mtp"};

/* A layer for multi-token prediction joins a token's embedding to the model's state, as no other layer does.
 */
static const char *const prediction_marks[] = {".nextn.",       ".eh_proj.",      ".enorm.", ".hnorm.",
                                               ".pre_fc_norm_", ".fc_embedding.", "mtp.fc."};

/* Returns what follows `start` in the text, or NULL if the text is NULL or does not begin with it. */
static const char *after(const char *text, const char *start) {
    return text && strncmp(text, start, strlen(start)) == 0 ? text + strlen(start) : NULL;
}

static bool is_in_part(const char *name, const char *part) {
    return after(name, part) || after(after(name, "model."), part) ||
           after(after(name, "language_model."), part);
}

static bool marks_prediction(const char *name) {
    for (size_t i = 0; i < COUNT_OF(prediction_marks); i++)
        if (strstr(name, prediction_marks[i]))
            return true;
    return false;
}

static void skip_part(NetworkBuilder *builder, const char *part) {
    for (size_t i = 0; i < builder->source->tensor_count; i++)
        if (is_in_part(builder->source->tensors[i].name, part))
            builder->used[i] = true;
}

static bool is_multimodal(const NetworkBuilder *builder) {
    return strstr(builder->prefix, "language_model.") ||
           config_value(builder, "text_config|vision_config|audio_config|vision_patch_size");
}

void weights_find_language_model(NetworkBuilder *builder) {
    builder->prefix = prefixes[0];
    if (builder_reads_gguf(builder)) {
        for (size_t i = 0; i < COUNT_OF(gguf_extras); i++)
            skip_part(builder, gguf_extras[i]);
        return;
    }
    bool predicts = config_value(builder, PREDICTION_LAYER_KEYS);
    for (size_t i = 0; i < builder->source->tensor_count; i++) {
        const char *name = builder->source->tensors[i].name;
        if (is_in_part(name, "mtp.") && marks_prediction(name))
            predicts = true;
        for (size_t p = 0; p < COUNT_OF(prefixes); p++)
            if (after(after(name, prefixes[p]), "layers.0."))
                builder->prefix = prefixes[p];
    }
    if (predicts)
        skip_part(builder, "mtp.");
    for (size_t i = 0; i < COUNT_OF(towers) && is_multimodal(builder); i++)
        skip_part(builder, towers[i]);
}

static bool is_in_layer(const NetworkBuilder *builder, const char *name, uint32_t layer) {
    const char *number =
        builder_reads_gguf(builder) ? after(name, "blk.") : after(after(name, builder->prefix), "layers.");
    return number && strtoul(number, NULL, 10) == layer;
}

static bool names_draft_head(const char *architecture) {
    for (size_t i = 0; architecture && i < COUNT_OF(draft_architectures); i++)
        if (strcasestr(architecture, draft_architectures[i]))
            return true;
    return false;
}

/* Returns whether the source has a layer for multi-token prediction, and no ordinary first layer. */
static bool has_only_prediction_layers(const NetworkBuilder *builder) {
    bool predicts = false;
    bool has_first_layer = false;
    for (size_t i = 0; i < builder->source->tensor_count; i++) {
        const char *name = builder->source->tensors[i].name;
        if (marks_prediction(name))
            predicts = true;
        if (strstr(name, "layers.0.") && !is_in_part(name, "mtp."))
            has_first_layer = true;
        if (after(name, "blk.0."))
            has_first_layer = true;
    }
    return predicts && !has_first_layer;
}

void weights_refuse_draft_head(NetworkBuilder *builder) {
    /* A draft head's config.json often has the model_type of an ordinary model, and only its class differs.
     */
    const json_t *classes = json_object_get(builder->source->config, "architectures");
    if (names_draft_head(builder->architecture) ||
        names_draft_head(json_string_value(json_array_get(classes, 0))) ||
        has_only_prediction_layers(builder))
        builder_fail(
            builder, STATUS_UNSUPPORTED,
            "this is a draft head, which only guesses tokens for another model; name that model instead");
}

bool weights_skip_prediction_layer(NetworkBuilder *builder, uint32_t layer) {
    const ModelSource *source = builder->source;
    bool present = false;
    bool marked = false;
    for (size_t i = 0; i < source->tensor_count; i++) {
        if (!is_in_layer(builder, source->tensors[i].name, layer))
            continue;
        present = true;
        if (marks_prediction(source->tensors[i].name))
            marked = true;
    }
    for (size_t i = 0; marked && i < source->tensor_count; i++)
        if (is_in_layer(builder, source->tensors[i].name, layer))
            builder->used[i] = true;
    return marked || !present;
}
