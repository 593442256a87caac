/* What a run says of itself at its end: the summary on stderr, and --stats-json. */
#include <errno.h>
#include <string.h>

#include "io/base/basics.h"
#include "io/base/report.h"
#include "runtime/programs/run/run.h"

static double ratio(double part, double whole) {
    return whole > 0 ? part / whole : 0;
}

static double hit_rate(const offload_stats *stats) {
    return ratio((double)stats->hits, (double)(stats->hits + stats->prefetched + stats->misses));
}

static json_t *count(uint64_t value) {
    return json_integer((json_int_t)value);
}

/* Returns the figures of a pack's checks over the whole run, or null if the model is no pack. */
static json_t *pack_stats(const offload_model *model) {
    offload_pack_stats stats = {.size = sizeof stats};
    if (offload_model_get_pack_stats(model, &stats) != OFFLOAD_OK || stats.copies == 0)
        return json_null();
    json_t *reads = json_array();
    for (uint32_t i = 0; i < stats.copies; i++)
        json_array_append_new(reads, count(stats.copy_bytes_read[i]));
    return json_pack("{so sf sf so sf so so so}", "checked_bytes", count(stats.checked_bytes), "check_s",
                     stats.check_seconds, "check_idle_disk_s", stats.check_idle_disk_seconds,
                     "checked_in_use_bytes", count(stats.checked_in_use_bytes), "check_in_use_s",
                     stats.check_in_use_seconds, "rereads", count(stats.rereads), "failed_copies",
                     count(stats.failed_copies), "copy_bytes_read", reads);
}

static json_t *text_or_null(const char *text) {
    return text ? json_string(text) : json_null();
}

static json_t *gpu_phase_stats(const offload_stats *stats) {
    return json_pack("{so so so so so so so so}", "graph_tokens", count(stats->graph_tokens), "spot_checks",
                     count(stats->spot_checks), "uploaded_uses", count(stats->uploaded_uses), "cpu_uses",
                     count(stats->cpu_uses), "promotions", count(stats->promotions), "demotions",
                     count(stats->demotions), "bytes_to_gpu", count(stats->bytes_to_gpu), "bytes_from_gpu",
                     count(stats->bytes_from_gpu));
}

/* Returns the GPU's figures, or null if none is in use. */
static json_t *gpu_stats(const offload_model_info *info, const offload_stats *prefill,
                         const offload_stats *decode) {
    if (info->gpu_layers == 0)
        return json_null();
    return json_pack("{sb so so sb ss? so so sb so so}", "unified_memory", info->unified_memory, "layers",
                     count(info->gpu_layers), "cpu_layers", count(info->layers - info->gpu_layers), "head",
                     info->gpu_head, "unsupported", info->unsupported, "vram_bytes", count(info->vram_bytes),
                     "slots", count(info->vram_slots), "pinned", info->pinned_memory, "prefill",
                     gpu_phase_stats(prefill), "decode", gpu_phase_stats(decode));
}

static int write_stats(const Outputs *outputs, const offload_model *model, const offload_stats *prefill,
                       const offload_stats *decode, double load_seconds, uint64_t generated) {
    const offload_model_info *info = &outputs->info;
    const struct {
        const char *key;
        json_t *value;
    } fields[] = {
        {"load_s", json_real(load_seconds)},
        {"prompt_tokens", count(prefill->tokens)},
        {"generated_tokens", count(generated)},
        {"drafted_tokens", count(decode->drafted_tokens)},
        {"accepted_tokens", count(decode->accepted_tokens)},
        {"prefill_s", json_real(prefill->seconds)},
        {"decode_s", json_real(decode->seconds)},
        {"prefill_tok_s", json_real(ratio((double)prefill->tokens, prefill->seconds))},
        {"decode_tok_s", json_real(ratio((double)decode->tokens, decode->seconds))},
        {"prefill_bytes_read", count(prefill->bytes_read)},
        {"prefill_passes", count(prefill->passes)},
        {"decode_bytes_read", count(decode->bytes_read)},
        {"cache_slots", count(info->cache_slots)},
        {"hits", count(decode->hits)},
        {"vram_hits", count(decode->vram_hits)},
        {"ram_hits", count(decode->hits - decode->vram_hits)},
        {"prefetched", count(decode->prefetched)},
        {"misses", count(decode->misses)},
        {"hit_rate", json_real(hit_rate(decode))},
        {"prefetch_recall",
         json_real(ratio((double)decode->guessed_misses, (double)(decode->prefetched + decode->misses)))},
        {"prefetch_wasted", count(decode->prefetch_wasted)},
        {"prefetch_wasted_bytes", count(decode->prefetch_wasted_bytes)},
        {"disk_wait_s", json_real(decode->disk_wait_seconds)},
        {"decode_check_s", json_real(decode->check_seconds)},
        {"decode_check_in_use_s", json_real(decode->check_in_use_seconds)},
        {"returned_bytes", count(info->most_returned_bytes)},
        {"peak_rss_bytes", count(offload_peak_memory_bytes())},
        {"mem_bytes", count(info->memory_bytes)},
        {"context", count(info->context)},
        {"chunk", count(info->chunk)},
        {"threads", count(info->threads)},
        {"io", json_string(info->io)},
        {"direct_io", json_boolean(info->direct_io)},
        {"device", json_string(info->device)},
        {"cpu_level", json_string(info->cpu_level)},
        {"gpu", gpu_stats(info, prefill, decode)},
        {"gpu_fallback", text_or_null(info->gpu_fallback)},
        {"failed_kernel", text_or_null(info->failed_kernel)},
        {"pack", pack_stats(model)},
    };
    json_t *object = json_object();
    bool failed = false;
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (json_object_set_new(object, fields[i].key, fields[i].value) != 0)
            failed = true;
    failed = failed ||
             json_dumpf(object, outputs->stats.stream, JSON_INDENT(2) | JSON_REAL_PRECISION(9)) != 0 ||
             fputc('\n', outputs->stats.stream) == EOF;
    json_decref(object);
    return failed ? CONSOLE_FAIL("%s: cannot write: %s", outputs->stats.path, strerror(errno)) : EXIT_DONE;
}

int outputs_report(Outputs *outputs, const offload_model *model, double load_seconds, uint64_t generated) {
    offload_stats prefill = {.size = sizeof prefill};
    offload_stats decode = {.size = sizeof decode};
    offload_model_get_info(model, &outputs->info); /* direct reads may have been refused since the start */
    offload_model_get_stats(model, OFFLOAD_PHASE_PREFILL, &prefill);
    offload_model_get_stats(model, OFFLOAD_PHASE_DECODE, &decode);
    char cache[128] = "";
    if (outputs->info.moe_layers > 0 && decode.tokens > 0)
        snprintf(cache, sizeof cache, "; %.1f%% hits in %u slots, %s read a token", 100 * hit_rate(&decode),
                 outputs->info.cache_slots, size_text(decode.bytes_read / decode.tokens).text);
    if (outputs->info.vram_slots > 0 && decode.tokens > 0)
        console_say(
            "%.1f%% of the experts used were in VRAM; %s over PCIe a token",
            100 * ratio((double)decode.vram_hits, (double)(decode.hits + decode.prefetched + decode.misses)),
            size_text((decode.bytes_to_gpu + decode.bytes_from_gpu) / decode.tokens).text);
    console_say("%llu prompt tokens at %.1f tok/s, %llu generated at %.1f tok/s%s; peak memory %s",
                (unsigned long long)prefill.tokens, ratio((double)prefill.tokens, prefill.seconds),
                (unsigned long long)generated, ratio((double)decode.tokens, decode.seconds), cache,
                size_text(offload_peak_memory_bytes()).text);
    return outputs->stats.stream ? write_stats(outputs, model, &prefill, &decode, load_seconds, generated)
                                 : EXIT_DONE;
}
