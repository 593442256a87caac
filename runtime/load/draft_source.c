#include "runtime/load/draft_source.h"

#include <stdlib.h>

#include "formats/hub/hub.h"

static const json_t *architecture_of(const ModelSource *source) {
    return source->naming == NAMING_GGUF ? json_object_get(source->config, "general.architecture") : NULL;
}

static Status open_head(const char *path, const ModelSource *model, ModelSource **head) {
    TRY(source_open(path, SOURCE_WHOLE, head));
    if (json_equal(architecture_of(model), architecture_of(*head)))
        return STATUS_OK;
    report_note("the MTP head is not used: %s and the model are not GGUFs of one architecture", path);
    source_close(*head);
    *head = NULL;
    return STATUS_OK;
}

Status draft_source_open(const char *name, const char *head_path, const ModelSource *model,
                         ModelSource **head) {
    *head = NULL;
    if (head_path)
        return open_head(head_path, model, head);
    if (!hub_is_spec(name) || model->naming != NAMING_GGUF)
        return STATUS_OK;
    char *cached;
    TRY(hub_find_draft_head(name, &cached));
    Status status = cached ? open_head(cached, model, head) : STATUS_OK;
    free(cached);
    /* The user did not ask for this file, so the model runs without it. */
    if (status != STATUS_OK && status != STATUS_NO_MEMORY) {
        report_note("the MTP head is not used: %s", error_message());
        return STATUS_OK;
    }
    return status;
}
