/* The first half of opening a model: from its name to its plan, with nothing large allocated. */
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "formats/assumed.h"
#include "formats/locate.h"
#include "io/base/machine.h"
#include "runtime/layers/draft_head.h"
#include "runtime/load/draft_source.h"
#include "runtime/load/identity.h"
#include "runtime/load/pack_checks.h"
#include "runtime/load/rope_overrides.h"
#include "runtime/model.h"
#include "runtime/models/families.h"
#include "runtime/text/vocab.h"

enum { MAX_THREADS = 1024, MAX_CONTEXT = 1 << 24, MAX_CHUNK = 1 << 16 };

static bool is_automatic(const char *choice) {
    return !choice || strcmp(choice, "auto") == 0;
}

static Status choose_cpu_level(const char *name, CpuLevel *level) {
    *level = cpu_level_best();
    if (is_automatic(name))
        return STATUS_OK;
    if (!cpu_level_from_name(name, level))
        return FAIL(STATUS_INVALID, "there is no CPU level '%s'; use auto, reference, avx2, avx512 or neon",
                    name);
    if (!cpu_level_available(*level))
        return FAIL(STATUS_UNSUPPORTED,
                    "the CPU level %s is unavailable here; the best that this machine has is %s", name,
                    cpu_level_name(cpu_level_best()));
    return STATUS_OK;
}

static const KvType kv_types[] = {
    [OFFLOAD_KV_F16] = KV_F16,       [OFFLOAD_KV_F32] = KV_F32,       [OFFLOAD_KV_Q8_0] = KV_Q8_0,
    [OFFLOAD_KV_BITS_2] = KV_BITS_2, [OFFLOAD_KV_BITS_3] = KV_BITS_3, [OFFLOAD_KV_BITS_3_5] = KV_BITS_3_5,
    [OFFLOAD_KV_BITS_4] = KV_BITS_4,
};

static Status check_options(offload_model *model) {
    const offload_model_options *options = &model->options;
    if ((unsigned)options->policy > OFFLOAD_POLICY_LRU ||
        (unsigned)options->prefetch > OFFLOAD_PREFETCH_OFF || (unsigned)options->io > OFFLOAD_IO_THREADS ||
        (unsigned)options->prefill_order > OFFLOAD_PREFILL_LAYERS ||
        (unsigned)options->graphs > OFFLOAD_GRAPHS_OFF || (unsigned)options->kv_type >= COUNT_OF(kv_types))
        return FAIL(STATUS_INVALID,
                    "policy, prefetch, io, prefill_order, graphs or kv_type has a value outside its enum");
    if (options->threads > MAX_THREADS || options->context > MAX_CONTEXT || options->chunk > MAX_CHUNK)
        return FAIL(STATUS_INVALID,
                    "the limits are %d threads (-t), a context of %d (-c) and a chunk of %d (-b)",
                    MAX_THREADS, MAX_CONTEXT, MAX_CHUNK);
    if (!(options->prefer_cached >= 0 && options->prefer_cached <= 1))
        return FAIL(STATUS_INVALID, "prefer_cached is from 0 to 1, not %g", options->prefer_cached);
    model->cpu.threads = options->threads ? options->threads : machine_default_threads();
    return choose_cpu_level(options->cpu_level, &model->cpu.level);
}

static Status build_network(offload_model *model, const char *name, bool with_draft_head) {
    KvType kv_type = kv_types[model->options.kv_type];
    if (!with_draft_head || model->options.no_draft)
        return network_build(model->source, NULL, kv_type, &model->network);
    TRY(draft_source_open(name, model->options.draft_head, model->source, &model->draft_source));
    if (!model->draft_source)
        return network_build(model->source, model->source, kv_type, &model->network);
    TRY(network_build(model->source, model->draft_source, kv_type, &model->network));
    if (!model->network->family_has_draft_head)
        report_note("the MTP head is not used: those of %s models are not supported", model->network->family);
    json_decref(model->draft_source->config);
    model->draft_source->config = NULL;
    return STATUS_OK;
}

static Status read_description(offload_model *model, const char *name, bool with_draft_head) {
    ModelSource *source = model->source;
    TRY(rope_override_config(&model->options, source));
    TRY(build_network(model, name, with_draft_head));
    if (model->network->moe.layers > 0)
        model->network->cache_preference = model->options.prefer_cached;
    model->network->trained_context =
        rope_extended_context(&model->options, source, model->network->trained_context);
    if (source->config_only)
        assumed_weights_note(source, model->network->moe.layers > 0);
    TRY(layout_init(&model->layout, model->network->moe, model->network->experts));
    Status status = vocab_from_source(source, &model->vocab);
    if (status != STATUS_OK && status != STATUS_NOT_FOUND)
        return status;
    TRY(generation_read(source, model->vocab, model->network->vocab_size, &model->generation));
    model->identity = identity_of_description(source);
    /* A GGUF's metadata takes tens of MiB as JSON, all of which can hold experts instead. */
    json_decref(source->config);
    source->config = NULL;
    malloc_trim(0);
    return STATUS_OK;
}

static void enable_direct_reads(const ModelSource *source) {
    const File *refused = NULL;
    for (size_t i = 0; i < source->file_count; i++)
        if (!source->files[i]->remote && !file_enable_direct(source->files[i]))
            refused = source->files[i];
    if (refused)
        report_note("%s: O_DIRECT does not work on this file system; reading through the page cache",
                    refused->path);
}

/* How the files of an hf: model are reached. */
typedef struct {
    bool download;
    HubPreview *preview; /* not NULL for the look at its headers that comes before a download */
} HubAccess;

static Status locate(offload_model *model, const char *name, HubAccess access, const Observer *observer) {
    const char *const *mirrors = model->options.mirrors;
    if (mirrors && *mirrors)
        return locate_mirrored(name, mirrors, &model->source);
    if (access.preview)
        return locate_preview(name, access.preview, &model->source);
    if (access.download)
        return locate_whole(name, observer, &model->source);
    return locate_headers(name, SOURCE_PLAN, &model->source);
}

static Status describe(offload_model *model, const char *name, const offload_model_options *options,
                       HubAccess access, bool with_draft_head) {
    TRY(struct_import(&model->options, sizeof model->options, options, "offload_model_options"));
    TRY(check_options(model));
    TRY(model_open_gpu(model));
    TRY(read_queue_create((ReadQueueOptions){.method = (ReadMethod)model->options.io}, &model->queue));
    UserObserver watcher;
    user_observer_init(&watcher, model->options.progress, model->options.cancel, model->options.user);
    uint64_t earlier_peak = process_peak_resident_bytes();
    TRY(locate(model, name, access, &watcher.observer));
    TRY(read_description(model, name, with_draft_head));
    enable_direct_reads(model->source);
    if (model->draft_source)
        enable_direct_reads(model->draft_source);
    model->cpu.max_columns = model->network->max_columns;
    TRY(cpu_device_create(&model->cpu, &model->device));
    TRY(model_enable_checks(model));
    return model_make_plan(model, earlier_peak);
}

/* *model is left for the caller to close, even after a failure. */
static Status try_describing(const char *name, const offload_model_options *options, HubAccess access,
                             bool with_draft_head, offload_model **model) {
    *model = calloc(1, sizeof **model);
    if (!*model)
        return FAIL_NO_MEMORY();
    (*model)->lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    return describe(*model, name, options, access, with_draft_head);
}

static Status create_described(const char *name, const offload_model_options *options, HubAccess access,
                               offload_model **model) {
    Status status = try_describing(name, options, access, true, model);
    if (status == STATUS_NO_MEMORY && *model && (*model)->network &&
        network_has_draft_head((*model)->network)) {
        offload_model_close(*model);
        malloc_trim(0);
        status = try_describing(name, options, access, false, model);
        if (status == STATUS_OK)
            report_note("the MTP head is not used: the memory budget has no room for it");
    }
    if (status != STATUS_OK) {
        offload_model_close(*model);
        *model = NULL;
    }
    return status;
}

static bool needs_draft_head_file(const offload_model *model) {
    return !model->options.no_draft && !model->options.draft_head && model->source->naming == NAMING_GGUF &&
           model->network->family_has_draft_head && !network_has_draft_head(model->network);
}

/* Describes and plans a model from its headers on the hub, so that one which cannot run is not downloaded.
 * Its MTP head is fetched here, before the model, since a model that is whole never asks the hub again. */
static Status prepare_download(const char *spec, const offload_model_options *options) {
    offload_model_options imported = {0};
    TRY(struct_import(&imported, sizeof imported, options, "offload_model_options"));
    UserObserver watcher;
    user_observer_init(&watcher, NULL, imported.cancel, imported.user);
    HubPreview preview = {.observer = &watcher.observer};
    offload_model *model;
    Status status = create_described(spec, options, (HubAccess){.preview = &preview}, &model);
    bool fetches_head = status == STATUS_OK && needs_draft_head_file(model);
    offload_model_close(model);
    malloc_trim(0);
    if (fetches_head) {
        user_observer_init(&watcher, imported.progress, imported.cancel, imported.user);
        return hub_download_draft_head(spec, &watcher.observer);
    }
    if (status == STATUS_OK || !preview.range_ignored)
        return status;
    report_note("the server ignores Range requests, so the model is checked only after its download");
    return STATUS_OK;
}

Status model_describe(const char *name, const offload_model_options *options, bool download,
                      offload_model **model) {
    *model = NULL;
    if (download && hub_is_spec(name) && !hub_is_cached(name))
        TRY(prepare_download(name, options));
    return create_described(name, options, (HubAccess){.download = download}, model);
}
