/* The public calls that make and verify packs. */
#include "runtime/api.h"

#include <string.h>
#include <strings.h>

#include "formats/locate.h"
#include "io/base/machine.h"
#include "runtime/packer/packer.h"

static const WeightType offered_types[] = {TYPE_Q8_0, TYPE_Q6_K, TYPE_Q5_K, TYPE_Q4_K, TYPE_Q4_0};

/* Dense weights are a small part of a Mixture-of-Experts model, and every token passes through them. So these
 * mixes, which are named after llama.cpp's, keep them in Q8_0 and give the smaller type only to the experts.
 */
static const struct {
    const char *name;
    WeightType experts;
} mixes[] = {{"Q4_K_M", TYPE_Q4_K},
             {"Q4_K_S", TYPE_Q4_K},
             {"Q5_K_M", TYPE_Q5_K},
             {"Q5_K_S", TYPE_Q5_K},
             {"Q6_K_M", TYPE_Q6_K}};

/* A user's options, and an observer that reports all progress to them as one stage. */
typedef struct {
    offload_pack_options options;
    offload_stage stage;
    Observer observer;
} PackCall;

static void forward_progress(void *user, Stage stage, uint64_t done, uint64_t total) {
    const PackCall *call = user;
    (void)stage;
    if (call->options.progress)
        call->options.progress(call->options.user, call->stage, done, total);
}

static bool forward_cancel(void *user) {
    const PackCall *call = user;
    return call->options.cancel && call->options.cancel(call->options.user);
}

static Status begin_call(PackCall *call, const offload_pack_options *options, offload_stage stage) {
    *call = (PackCall){.stage = stage, .observer = {forward_progress, forward_cancel, call}};
    TRY(struct_import(&call->options, sizeof call->options, options, "offload_pack_options"));
    if (call->options.threads == 0)
        call->options.threads = machine_default_threads();
    return STATUS_OK;
}

static Status export_info(const PackSummary *summary, offload_pack_info *info) {
    offload_pack_info ours = {.file_bytes = summary->file_bytes,
                              .content_bytes = summary->content_bytes,
                              .segments = summary->segments,
                              .compressed_segments = summary->compressed_segments};
    return info ? struct_export(info, &ours, sizeof ours, "offload_pack_info") : STATUS_OK;
}

static Status choose_type(const char *name, WeightType *type) {
    *type = TYPE_COUNT;
    for (size_t i = 0; name && i < COUNT_OF(offered_types); i++)
        if (strcasecmp(name, type_traits(offered_types[i])->name) == 0)
            *type = offered_types[i];
    if (name && *type == TYPE_COUNT)
        return FAIL(STATUS_INVALID,
                    "cannot quantise to '%s'; use Q8_0, Q6_K, Q5_K, Q4_K or Q4_0, or for the whole model a "
                    "mix such as Q4_K_M",
                    name);
    return STATUS_OK;
}

static Status choose_model_types(const char *name, PackTypes *types) {
    for (size_t i = 0; name && i < COUNT_OF(mixes); i++)
        if (strcasecmp(name, mixes[i].name) == 0) {
            *types = (PackTypes){.dense = TYPE_Q8_0, .experts = mixes[i].experts};
            return STATUS_OK;
        }
    TRY(choose_type(name, &types->dense));
    types->experts = types->dense;
    return STATUS_OK;
}

static Status create(const char *source, const char *path, const offload_pack_options *given,
                     offload_pack_info *info) {
    PackCall call;
    TRY(begin_call(&call, given, OFFLOAD_STAGE_PACK));
    const offload_pack_options *options = &call.options;
    const char *paths[MAX_COPIES];
    PackRequest request = {.source = source,
                           .paths = paths,
                           .compress = options->zstd,
                           .threads = options->threads,
                           .observer = &call.observer};
    TRY(locate_copies(path, options->mirrors, paths, &request.path_count));
    TRY(choose_model_types(options->type, &request.types));
    if (options->expert_type)
        TRY(choose_type(options->expert_type, &request.types.experts));
    PackSummary summary;
    TRY(pack_create(&request, &summary));
    return export_info(&summary, info);
}

offload_status offload_pack_create(const char *source, const char *path, const offload_pack_options *options,
                                   offload_pack_info *info) {
    return public_status(create(source, path, options, info));
}

offload_status offload_pack_verify(const char *path, const offload_pack_options *options,
                                   offload_pack_info *info) {
    PackCall call;
    PackSummary summary;
    Status status = begin_call(&call, options, OFFLOAD_STAGE_VERIFY);
    if (status == STATUS_OK)
        status = pack_verify(path, call.options.threads, &call.observer, &summary);
    if (status == STATUS_OK)
        status = export_info(&summary, info);
    return public_status(status);
}
