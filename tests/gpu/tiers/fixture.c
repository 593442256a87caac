#include "tests/gpu/tiers/fixture.h"

#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <zstd.h>

#include "io/base/basics.h"
#include "io/file.h"
#include "runtime/model.h"

#define MOST_BYTES (16 * MIB)

void check_below(double error, double bound, int line) {
    if (!(error < bound))
        fail_msg("line %d: an error of %g is not below %g", line, error, bound);
}

static const char *fixture_path(const char *name, const char *file) {
    char path[128];
    snprintf(path, sizeof path, "fixtures/%s/%s", name, file);
    return shared_path(path);
}

static char *read_whole(const char *path, size_t *size) {
    File *file;
    char *bytes;
    assert_ok(file_open(path, &file));
    assert_ok(file_read_all(file, MOST_BYTES, &bytes));
    *size = file->size;
    file_close(file);
    return bytes;
}

static const char *unpack_model(const char *name) {
    if (strstr(name, "_q4_k_m"))
        return fixture_path(name, "model-00001-of-00003.gguf");
    size_t size;
    char *packed = read_whole(fixture_path(name, "model.gguf.zst"), &size), *model = malloc(MOST_BYTES);
    size = ZSTD_decompress(model, MOST_BYTES, packed, size);
    assert_false(ZSTD_isError(size));
    const char *path = scratch_file(name, model, size);
    free(packed);
    free(model);
    return path;
}

char fixture_notes[4096];

static void keep_note(void *user, const char *line) {
    (void)user;
    strncat(fixture_notes, line, sizeof fixture_notes - strlen(fixture_notes) - 1);
}

void fixture_forget_self_tests(void) {
    static unsigned folders;
    char name[32];
    char folder[PATH_MAX];
    snprintf(name, sizeof name, "cache-%u", folders++);
    assert_int_equal(mkdir(scratch_path(name), 0700), 0);
    assert_non_null(realpath(scratch_path(name), folder));
    setenv("XDG_CACHE_HOME", folder, 1);
}

void steer(const char *variable, const char *value) {
    if (!sim_counters)
        skip();
    setenv(variable, value, 1);
}

int fixture_set_up(void **state) {
    static Fixture fixture;
    fixture = (Fixture){0};
    *state = &fixture;
    return 0;
}

int fixture_tear_down(void **state) {
    static const char *const settings[] = {"CUDA_SIM_FAIL",       "CUDA_SIM_KERNEL",  "CUDA_SIM_LINK_RATE",
                                           "CUDA_SIM_SKIP_WAITS", "CUDA_SIM_DEVICES", "CUDA_SIM_VRAM",
                                           "CUDA_SIM_PIN_LIMIT",  "CUDA_SIM_DRIVER",  "CUDA_SIM_UNIFIED"};
    fixture_release(*state);
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        unsetenv(settings[i]);
    return 0;
}

void fixture_read(Fixture *fixture, const char *name) {
    static bool has_own_cache;
    need_gpu();
    if (!has_own_cache)
        fixture_forget_self_tests();
    has_own_cache = true;
    offload_set_note_handler(keep_note, NULL);
    *fixture = (Fixture){.path = unpack_model(name), .info = {.size = sizeof fixture->info}};
    json_t *tokens = json_load_file(fixture_path(name, "reference.json"), 0, NULL);
    fixture->token_count = (uint32_t)json_array_size(tokens);
    assert_in_range(fixture->token_count, 1, MAX_FIXTURE_TOKENS);
    for (size_t i = 0; i < fixture->token_count; i++)
        fixture->tokens[i] = (int32_t)json_integer_value(json_array_get(tokens, i));
    json_decref(tokens);
    size_t size;
    fixture->logits = (float *)read_whole(fixture_path(name, "reference.f32"), &size);
    fixture->vocab_size = (uint32_t)(size / sizeof(float) / max_u64(fixture->token_count, 1));
    fixture->options =
        (offload_model_options){.size = sizeof fixture->options,
                                .context = fixture->token_count,
                                .chunk = LONG_CHUNK,
                                .threads = 1,
                                .policy = OFFLOAD_POLICY_LRU, /* which swaps at every chance */
                                .kv_type = OFFLOAD_KV_F32,
                                .device = "cuda",
                                .graphs = OFFLOAD_GRAPHS_OFF, /* "auto" would depend on timing */
                                .no_profile = true};
    assert_done(offload_model_plan(fixture->path, &fixture->options, &fixture->info, NULL));
    fixture->options.cache_slots = fixture->info.top_k + 2;
}

static bool fits(Fixture *fixture, uint32_t layers, uint32_t slots) {
    offload_model_info *info = &fixture->info;
    return offload_model_plan(fixture->path, &fixture->options, info, NULL) == OFFLOAD_OK && info->gpu_head &&
           info->gpu_layers >= layers && info->vram_slots >= slots;
}

void fixture_fit_vram(Fixture *fixture, uint32_t layers, uint32_t slots) {
    uint64_t enough = MOST_BYTES;
    for (uint64_t step = enough / 2; step >= 4 * KIB; step /= 2) {
        fixture->options.vram_bytes = enough - step;
        enough -= fits(fixture, layers, slots) ? step : 0;
    }
    fixture->options.vram_bytes = enough;
}

void fixture_open(Fixture *fixture) {
    fixture_close(fixture);
    fixture_notes[0] = '\0';
    assert_ok(model_describe(fixture->path, &fixture->options, false, &fixture->model));
    offload_model *model = fixture->model;
    for (int layer = 0; layer < (int)model->network->layer_count; layer++)
        if (fixture->cpu_layers >> layer & 1)
            NETWORK_NEEDS(model->network, layer, multiply_transposed);
    if (fixture->cpu_layers)
        assert_ok(model_plan_memories(model, model_vram_budget(model)));
    if (fixture->vram_slots)
        model->gpu_plan.slots = min_u64(model->gpu_plan.slots, fixture->vram_slots);
    if (fixture->pin_step)
        model->gpu->pin_step = fixture->pin_step;
    assert_ok(model_load(model));
    assert_done(offload_model_get_info(fixture->model, &fixture->info));
}

void fixture_pass_self_test(Fixture *fixture) {
    fixture_open(fixture);
    assert_null(fixture->info.gpu_fallback);
    fixture_close(fixture);
}

void fixture_close(Fixture *fixture) {
    offload_model_close(fixture->model);
    fixture->model = NULL;
}

void fixture_release(Fixture *fixture) {
    fixture_close(fixture);
    free(fixture->logits);
    fixture->logits = NULL;
}

float fixture_error(const Fixture *fixture, const offload_session *session) {
    const float *logits = offload_session_logits(session);
    const float *expected = fixture->logits + (offload_session_length(session) - 1) * fixture->vocab_size;
    float worst = 0;
    for (size_t i = 0; i < fixture->vocab_size; i++)
        worst = isnan(logits[i]) ? INFINITY : fmaxf(worst, fabsf(logits[i] - expected[i]));
    return worst;
}

offload_status fixture_feed(const Fixture *fixture, uint32_t decoded, float *errors) {
    static const size_t chunks[FIXTURE_CHUNKS] = {LONG_CHUNK, SHORT_CHUNK};
    offload_session *session;
    offload_status status = offload_session_create(fixture->model, NULL, &session);
    for (uint32_t call = 0; call < FIXTURE_CHUNKS + decoded && status == OFFLOAD_OK; call++) {
        const int32_t *next = fixture->tokens + offload_session_length(session);
        status = call < FIXTURE_CHUNKS ? offload_session_prefill(session, next, chunks[call])
                                       : offload_session_decode(session, *next);
        if (status == OFFLOAD_OK)
            errors[call] = fixture_error(fixture, session);
    }
    offload_session_destroy(session);
    return status;
}

float fixture_worst_error(const Fixture *fixture, uint32_t decoded) {
    float errors[MAX_FIXTURE_TOKENS], worst = 0;
    if (fixture_feed(fixture, decoded, errors) != OFFLOAD_OK) {
        print_message("# %s\n", offload_last_error());
        return INFINITY;
    }
    for (uint32_t i = 0; i < FIXTURE_CHUNKS + decoded; i++)
        worst = fmaxf(worst, errors[i]);
    return worst;
}

offload_stats fixture_stats(const Fixture *fixture, offload_phase phase) {
    offload_stats stats = {.size = sizeof stats};
    assert_done(offload_model_get_stats(fixture->model, phase, &stats));
    return stats;
}
