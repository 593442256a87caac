/* Where in a checkpoint the language model lies, and what lies beside it and is not run. */
#include <stdlib.h>
#include <string.h>

#include "runtime/builder.h"

static const char *const prefixes[] = {"model.", "model.language_model.", "language_model.model.", ""};

/* These may follow "model." or "language_model.". */
static const char *const skipped_parts[] = {
    "visual.",      "vision_",       "embed_vision.",          "audio_tower.",
    "embed_audio.", "mm_projector.", "multi_modal_projector.", "mtp.",
};

/* The rest of the text, or NULL if it starts otherwise. */
static const char *after(const char *text, const char *start) {
    return text && strncmp(text, start, strlen(start)) == 0 ? text + strlen(start) : NULL;
}

static bool is_skipped(const char *name) {
    const char *starts[] = {name, after(name, "model."), after(name, "language_model.")};
    for (size_t i = 0; i < COUNT_OF(starts) * COUNT_OF(skipped_parts); i++)
        if (after(starts[i % COUNT_OF(starts)], skipped_parts[i / COUNT_OF(starts)]))
            return true;
    return false;
}

void weights_find_language_model(Builder *builder) {
    builder->prefix = prefixes[0];
    for (size_t i = 0; !builder_reads_gguf(builder) && i < builder->source->tensor_count; i++) {
        const char *name = builder->source->tensors[i].name;
        builder->used[i] |= is_skipped(name);
        for (size_t p = 0; p < COUNT_OF(prefixes); p++)
            if (after(after(name, prefixes[p]), "layers.0."))
                builder->prefix = prefixes[p];
    }
}

void weights_skip_layers(Builder *builder, uint32_t first, uint32_t count) {
    for (size_t i = 0; i < builder->source->tensor_count; i++) {
        const char *name = builder->source->tensors[i].name;
        const char *number = builder_reads_gguf(builder) ? after(name, "blk.")
                                                         : after(after(name, builder->prefix), "layers.");
        unsigned long layer = number ? strtoul(number, NULL, 10) : 0;
        builder->used[i] |= number && layer >= first && layer - first < count;
    }
}
