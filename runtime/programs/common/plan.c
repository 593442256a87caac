#include "runtime/programs/common/plan.h"

#include <errno.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"
#include "runtime/programs/common/console.h"
#include "runtime/programs/common/output_file.h"

#define OPTION(member) offsetof(PlanFlags, options.member)

static const char *parse_speed(const Flag *flag, const char *text, void *to) {
    FlagNumber gigabytes;
    if (flag_number(flag, text, &gigabytes) || gigabytes.value < 0.001 || gigabytes.value > 100000)
        return "a speed in GB/s, from 0.001 to 100000";
    *(double *)to = gigabytes.value * 1e9;
    return NULL;
}

static const Flag plan_flags[] = {
    {"--plan", NULL, flag_switch, offsetof(PlanFlags, wanted),
     "print the memory plan and the expected speed; run nothing"},
    {"--type", "QUANT", flag_text, OPTION(type), "plan a config.json as a GGUF of this type, such as Q4_K_M"},
    {"--trace", "FILE", flag_text, OPTION(trace), "take the hit rate from a trace of this model"},
    {"--disk-speed", "GB/S", parse_speed, OPTION(disk_bytes_per_second),
     "how fast the disk reads (default: measured)"},
    {"--ram-speed", "GB/S", parse_speed, OPTION(ram_bytes_per_second),
     "how fast the CPU reads weights from RAM (default: measured)"},
    {"--gpu-speed", "GB/S", parse_speed, OPTION(gpu_bytes_per_second),
     "the GPU's memory bandwidth (default: from --self-test, or else 504)"},
    {0},
};

FlagTable plan_flags_table(PlanFlags *plan) {
    *plan = (PlanFlags){.options.size = sizeof plan->options};
    return (FlagTable){.title = "Planning, for this machine or another; --vram needs no GPU here",
                       .flags = plan_flags,
                       .values = plan};
}

int plan_flags_finish(const PlanFlags *plan) {
    const offload_plan_options *options = &plan->options;
    bool has_speed = options->disk_bytes_per_second > 0 || options->ram_bytes_per_second > 0 ||
                     options->gpu_bytes_per_second > 0;
    if (!plan->wanted && (options->type || options->trace || has_speed))
        return CONSOLE_USAGE("--type, --trace, --disk-speed, --ram-speed and --gpu-speed go with --plan");
    return EXIT_DONE;
}

typedef struct {
    const char *key;
    json_t *value;
} PlanField;

/* Takes over the values, and returns NULL if one of them is. */
static json_t *object_of(const PlanField *fields, size_t count) {
    json_t *object = json_object();
    bool failed = false;
    for (size_t i = 0; i < count; i++)
        if (json_object_set_new(object, fields[i].key, fields[i].value) != 0)
            failed = true;
    if (!failed)
        return object;
    json_decref(object);
    return NULL;
}

static json_t *count(uint64_t value) {
    return json_integer((json_int_t)value);
}

static json_t *text_or_null(const char *text) {
    return text ? json_string(text) : json_null();
}

static json_t *alternative_json(const offload_forecast *forecast) {
    bool runs = forecast->decode_tokens_per_second > 0;
    const PlanField fields[] = {
        {"change", json_string(forecast->change)},
        {"quant", text_or_null(forecast->quant)},
        {"file_bytes", forecast->quant ? count(forecast->file_bytes) : json_null()},
        {"mem_bytes", runs ? count(forecast->memory_bytes) : json_null()},
        {"vram_bytes", runs ? count(forecast->vram_bytes) : json_null()},
        {"disk_bytes_s", runs ? json_real(forecast->disk_bytes_per_second) : json_null()},
        {"decode_tok_s", runs ? json_real(forecast->decode_tokens_per_second) : json_null()},
        {"hit_rate", runs ? json_real(forecast->hit_rate) : json_null()},
        {"bottleneck", text_or_null(forecast->bottleneck)},
    };
    return object_of(fields, COUNT_OF(fields));
}

static json_t *alternatives_json(const PlanReport *report) {
    json_t *list = json_array();
    for (size_t i = 1; i < report->forecast_count; i++) {
        if (json_array_append_new(list, alternative_json(&report->forecasts[i])) != 0) {
            json_decref(list);
            return NULL;
        }
    }
    return list;
}

static json_t *gpu_json(const offload_model_info *info, const offload_forecast *forecast) {
    if (info->gpu_layers == 0)
        return json_null();
    const PlanField fields[] = {
        {"layers", count(info->gpu_layers)},
        {"cpu_layers", count(info->layers - info->gpu_layers)},
        {"head", json_boolean(info->gpu_head)},
        {"vram_bytes", count(info->vram_bytes)},
        {"slots", count(info->vram_slots)},
        {"hit_rate", json_real(forecast->vram_hit_rate)},
        {"bytes_s", json_real(forecast->gpu_bytes_per_second)},
        {"origin", json_string(forecast->gpu_origin)},
    };
    return object_of(fields, COUNT_OF(fields));
}

static json_t *plan_json(const PlanReport *report) {
    const offload_model_info *info = &report->info;
    const offload_forecast *forecast = &report->forecasts[0];
    const PlanField fields[] = {
        {"family", json_string(info->family)},
        {"decode_tok_s", json_real(forecast->decode_tokens_per_second)},
        {"decode_tok_s_range", json_pack("[ff]", forecast->decode_low, forecast->decode_high)},
        {"hit_rate", json_real(forecast->hit_rate)},
        {"hit_rate_range", json_pack("[ff]", forecast->hit_rate_low, forecast->hit_rate_high)},
        {"hit_rate_source", text_or_null(forecast->hit_rate_source)},
        {"bottleneck", json_string(forecast->bottleneck)},
        {"token_disk_s", json_real(forecast->disk_seconds)},
        {"token_cpu_s", json_real(forecast->cpu_seconds)},
        {"token_gpu_s", json_real(forecast->gpu_seconds)},
        {"token_weight_bytes", count(forecast->active_bytes_per_token)},
        {"token_read_bytes", count(forecast->read_bytes_per_token)},
        {"prompt_500_s", json_real(forecast->short_prompt_seconds)},
        {"prompt_20000_s", json_real(forecast->long_prompt_seconds)},
        {"disk_bytes_s", json_real(forecast->disk_bytes_per_second)},
        {"disk_origin", json_string(forecast->disk_origin)},
        {"ram_bytes_s", json_real(forecast->ram_bytes_per_second)},
        {"ram_origin", json_string(forecast->ram_origin)},
        {"file_bytes", count(forecast->file_bytes)},
        {"expert_bytes", count(info->expert_bytes)},
        {"mem_bytes", count(info->memory_bytes)},
        {"program_bytes", count(info->program_bytes)},
        {"dense_bytes", count(info->dense_bytes)},
        {"kv_bytes", count(info->kv_bytes)},
        {"scratch_bytes", count(info->scratch_bytes)},
        {"slot_bytes", count(info->slot_bytes)},
        {"cache_slots", count(info->cache_slots)},
        {"context", count(info->context)},
        {"chunk", count(info->chunk)},
        {"threads", count(info->threads)},
        {"device", json_string(info->device)},
        {"gpu", gpu_json(info, forecast)},
        {"alternatives", alternatives_json(report)},
    };
    return object_of(fields, COUNT_OF(fields));
}

static int write_json(const PlanReport *report, const offload_model *model, Output *output) {
    if (!output->stream)
        return EXIT_DONE;
    if (offload_model_has_file(model, fileno(output->stream)))
        return CONSOLE_FAIL("%s: this is a model file, and will not be overwritten", output->path);
    if (output_start(output) != EXIT_DONE)
        return EXIT_FAILED;
    json_t *object = plan_json(report);
    if (!object)
        return CONSOLE_FAIL("out of memory");
    /* The output may be stdout under another name, and should then follow the text. */
    fflush(stdout);
    bool failed = json_dumpf(object, output->stream, JSON_INDENT(2) | JSON_REAL_PRECISION(9)) != 0 ||
                  fputc('\n', output->stream) == EOF;
    json_decref(object);
    return failed ? CONSOLE_FAIL("%s: cannot write: %s", output->path, strerror(errno)) : EXIT_DONE;
}

/* The caller frees report->forecasts, also after a failure. */
static int fill_report(const offload_plan *plan, PlanReport *report) {
    report->info.size = sizeof report->info;
    report->forecast_count = offload_plan_forecast_count(plan);
    report->forecasts = calloc(report->forecast_count, sizeof *report->forecasts);
    if (!report->forecasts)
        return CONSOLE_FAIL("out of memory");
    int status = console_check(offload_model_get_info(offload_plan_model(plan), &report->info));
    for (size_t i = 0; status == EXIT_DONE && i < report->forecast_count; i++) {
        report->forecasts[i].size = sizeof report->forecasts[i];
        status = console_check(offload_plan_get_forecast(plan, i, &report->forecasts[i]));
    }
    return status;
}

int plan_run(const PlanFlags *flags, const char *model, const offload_model_options *options,
             const char *stats_path) {
    Output output;
    offload_plan *plan = NULL;
    PlanReport report = {.model = model, .options = &flags->options};
    int status = output_open(stats_path, &output) || output_protect(&output, model, "a model file") ||
                 output_protect(&output, flags->options.trace, "the file of --trace") ||
                 console_check(offload_plan_create(model, options, &flags->options, &plan)) ||
                 fill_report(plan, &report);
    if (status == EXIT_DONE) {
        plan_print(&report);
        status = write_json(&report, offload_plan_model(plan), &output);
    }
    free(report.forecasts);
    offload_plan_destroy(plan);
    return output_close(&output) == EXIT_DONE ? status : EXIT_FAILED;
}
