/* A converted model with transformers' logits, run on the GPU. */
#ifndef TESTS_GPU_TIERS_FIXTURE_H
#define TESTS_GPU_TIERS_FIXTURE_H

#include "runtime/offload.h"
#include "tests/gpu/tiers/simulator.h"

#define assert_below(error, bound) check_below((error), (bound), __LINE__)
void check_below(double error, double bound, int line);

enum { MAX_FIXTURE_TOKENS = 288 };

typedef struct {
    const char *path;
    int32_t tokens[MAX_FIXTURE_TOKENS];
    uint32_t token_count, vocab_size;
    float *logits; /* a row for each token */

    offload_model_options options; /* exact arithmetic, and RAM for one layer's choice and a little more */
    uint32_t vram_slots; /* if set, fewer than the plan's: a tiny model's scratch would lend it many */
    uint32_t cpu_layers; /* a bit for each layer that is to need an operation which has no GPU kernel */
    size_t pin_step;     /* if set, smaller than the GPU's own, which would cover a tiny model whole */
    offload_model *model;
    offload_model_info info;
} Fixture;

/* A test that gets a zeroed Fixture as its state, and after which the simulator's settings are cleared. */
#define with_fixture(test) cmocka_unit_test_setup_teardown(test, fixture_set_up, fixture_tear_down)
int fixture_set_up(void **state);
int fixture_tear_down(void **state);
/* Sets one of the simulator's variables for GPUs that are opened from now on. A real GPU skips the test. */
void steer(const char *variable, const char *value);

/* The library's notes since the fixture was last opened. */
extern char fixture_notes[4096];
#define assert_noted(words) assert_non_null(strstr(fixture_notes, words))

/* Self-tests are remembered in a scratch folder. This starts a new one. */
void fixture_forget_self_tests(void);
/* Leaves a pass in the record, so that failures which are injected later meet the model and not its test. */
void fixture_pass_self_test(Fixture *fixture);

void fixture_read(Fixture *fixture, const char *name);
/* Sets options.vram_bytes to the least that leaves this many layers on the GPU and this many slots. */
void fixture_fit_vram(Fixture *fixture, uint32_t layers, uint32_t slots);
/* Closes it first, if it is open. */
void fixture_open(Fixture *fixture);
void fixture_close(Fixture *fixture);
void fixture_release(Fixture *fixture);

/* The largest difference of the session's logits from the reference; infinite for one that is no number. */
float fixture_error(const Fixture *fixture, const offload_session *session);
/* Feeds a long chunk, a short one, and then `decoded` tokens one by one, into a new session. `errors` gets
 * the error after each call. */
offload_status fixture_feed(const Fixture *fixture, uint32_t decoded, float *errors);
/* The largest of those errors; infinite if a call failed. */
float fixture_worst_error(const Fixture *fixture, uint32_t decoded);
offload_stats fixture_stats(const Fixture *fixture, offload_phase phase);

enum { LONG_CHUNK = 33, SHORT_CHUNK = 3, FIXTURE_CHUNKS = 2 };

#endif
