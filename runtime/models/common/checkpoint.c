/* Finds the language model's tensors in a checkpoint, and skips those that are never run: vision and audio
 * towers, and layers for multi-token prediction. */
#include <stdlib.h>
#include <string.h>

#include "runtime/builder/builder.h"

static const char *const prefixes[] = {"model.", "model.language_model.", "language_model.model.", ""};

/* These may follow "model." or "language_model.". */
static const char *const towers[] = {"visual.",      "vision_",       "embed_vision.",         "audio_tower.",
                                     "embed_audio.", "mm_projector.", "multi_modal_projector."};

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
           config_value(builder, "text_config|vision_config|audio_config");
}

void weights_find_language_model(NetworkBuilder *builder) {
    builder->prefix = prefixes[0];
    if (builder_reads_gguf(builder))
        return;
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
