/* gpu-model-driver JOB: runs a model on the modelled machine, for bench/gpu/gpu_model.py. JOB is a JSON
 * object with the paths, the budgets, the constants and a list of steps. A step either prefills a new session
 * or decodes in the latest one. The output is a JSON array with the totals of each step. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/offload.h"
#include "tests/gpu/model/machine.h"

enum { LONGEST_CONTEXT = 32768 };

static void require(bool condition, const char *problem) {
    if (condition)
        return;
    fprintf(stderr, "gpu-model: %s\n", problem);
    _Exit(1);
}

static void check(offload_status status) {
    require(status == OFFLOAD_OK, offload_last_error());
}

static void read_constants(json_t *object) {
    MachineConstants *to = &modelled.constants;
    json_error_t error;
    require(json_unpack_ex(object, &error, 0, "{sF sF sF sF sF sF sF sF sF sF sF sF}", "vram_bytes_s",
                           &to->vram_rate, "bus_bytes_s", &to->bus_rate, "cpu_bytes_s", &to->cpu_rate,
                           "disk_bytes_s", &to->disk_rate, "gemm_operations_s", &to->gemm_rate,
                           "int8_gemm_operations_s", &to->int8_gemm_rate, "attention_operations_s",
                           &to->attention_rate, "launch_s", &to->launch, "shortest_kernel_s",
                           &to->shortest_kernel, "start_latency_s", &to->start_latency, "wake_s", &to->wake,
                           "other_work_s", &to->other_work) == 0,
            error.text);
}

static void run_passes(offload_session *session, offload_phase phase, uint32_t tokens) {
    static const int32_t prompt[LONGEST_CONTEXT];
    for (uint32_t done = 0, rows; done < tokens; done += rows) {
        rows = phase == OFFLOAD_PHASE_PREFILL ? offload_session_next_pass(session, tokens - done) : 1;
        routes_begin_pass(rows);
        check(phase == OFFLOAD_PHASE_PREFILL ? offload_session_prefill(session, prompt, rows)
                                             : offload_session_decode(session, 0));
        modelled.now += modelled.constants.other_work;
    }
}

static json_t *run_step(offload_model *model, offload_session *session, offload_phase phase,
                        uint32_t tokens) {
    offload_model_info info = {.size = sizeof info};
    offload_stats before = {.size = sizeof before};
    offload_stats after = before;
    check(offload_model_get_info(model, &info));
    require(info.gpu_layers == info.layers && info.gpu_head, "the dense weights do not fit in this VRAM");
    check(offload_model_get_stats(model, phase, &before));
    modelled.counters = (MachineCounters){0};
    double start = modelled.now;
    run_passes(session, phase, tokens);
    check(offload_model_get_stats(model, phase, &after));
    MachineCounters counted = modelled.counters;
    uint64_t uses =
        after.hits + after.prefetched + after.misses - before.hits - before.prefetched - before.misses;
    return json_pack("{sf sI sI sI sI sI sf sf sf sf sf}", "seconds", modelled.now - start, "bytes_read",
                     (json_int_t)(after.bytes_read - before.bytes_read), "kernels",
                     (json_int_t)counted.kernels, "host_syncs", (json_int_t)counted.host_syncs, "graph_calls",
                     (json_int_t)counted.graph_calls, "encoded_rows", (json_int_t)counted.encoded_rows,
                     "kernel_s", counted.kernel_seconds, "bus_s", counted.bus_seconds, "disk_s",
                     counted.disk_seconds, "cpu_s", counted.cpu_seconds, "vram_hit_rate",
                     (double)(after.vram_hits - before.vram_hits) / (double)uses);
}

static json_t *run_steps(offload_model *model, json_t *steps) {
    json_t *results = json_array();
    offload_session *session = NULL;
    for (size_t i = 0; i < json_array_size(steps); i++) {
        int prefilled = 0;
        int decoded = 0;
        require(json_unpack(json_array_get(steps, i), "{s?i s?i !}", "prefill", &prefilled, "decode",
                            &decoded) == 0 &&
                    (prefilled > 0) != (decoded > 0),
                "a step must either prefill or decode some tokens");
        if (prefilled > 0 || !session) {
            offload_session_destroy(session);
            check(offload_session_create(model, NULL, &session));
        }
        json_array_append_new(results, prefilled > 0
                                           ? run_step(model, session, OFFLOAD_PHASE_PREFILL, prefilled)
                                           : run_step(model, session, OFFLOAD_PHASE_DECODE, decoded));
    }
    offload_session_destroy(session);
    return results;
}

int main(int argc, char **argv) {
    require(argc == 2, "this is the driver of bench/gpu-model; run that");
    json_error_t error;
    json_t *job = json_loads(argv[1], 0, &error);
    const char *model_path;
    const char *trace_path;
    json_int_t memory_bytes;
    json_int_t vram_bytes;
    int context;
    json_t *constants;
    json_t *steps;
    require(job, error.text);
    require(json_unpack_ex(job, &error, 0, "{ss ss sI sI si so so}", "model", &model_path, "trace",
                           &trace_path, "mem", &memory_bytes, "vram", &vram_bytes, "context", &context,
                           "constants", &constants, "steps", &steps) == 0,
            error.text);
    require(context <= LONGEST_CONTEXT, "the prompt is too long");
    read_constants(constants);
    require(routes_load(trace_path) == STATUS_OK, error_message());

    offload_model_options options = {.size = sizeof options,
                                     .memory_bytes = (uint64_t)memory_bytes,
                                     .vram_bytes = (uint64_t)vram_bytes,
                                     .context = (uint32_t)context,
                                     .threads = 1,
                                     .device = "cuda",
                                     .preload = true,
                                     .no_profile = true};
    offload_model *model;
    check(offload_model_open(model_path, &options, &model));
    json_t *results = run_steps(model, steps);
    json_dumpf(results, stdout, 0);
    json_decref(results);
    offload_model_close(model);
    json_decref(job);
    return 0;
}
