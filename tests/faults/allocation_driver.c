/* allocation-driver MODEL open|turn|pack ARGUMENT [FIRST [STEP]]: does a job once for each request for
 * memory that it makes, with that request refused. Each time it must give the usual result or say that
 * memory ran out, and leave nothing behind. Prints a line for each time that it does not, then the count.
 *   open   from opening the model to a few tokens and a saved state; the argument is a prompt, or ""
 *   turn   with the model open, from the chat request in the argument to the events of its reply
 *   pack   packs the model into the path in the argument, and verifies that
 * GLIBC_TUNABLES=glibc.pthread.stack_cache_size=0 keeps ended threads from looking like leaks, and
 * SHOW_REFUSAL=1 prints where each refused request came from. */
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/offload.h"
#include "tests/faults/allocator.h"

enum { OPEN_TOKENS = 2, TURN_TOKENS = 80, PATIENCE_SECONDS = 60 };

typedef struct {
    const char *path, *argument;
    offload_model *model;
    offload_session *session;
    offload_sampler *sampler;
    offload_turn *turn;
    int32_t *tokens;
    uint64_t digest;
} DriverJob;

typedef offload_status Work(DriverJob *job);

#define CHECK(call)                                                                                          \
    do {                                                                                                     \
        offload_status checked = (call);                                                                     \
        if (checked != OFFLOAD_OK)                                                                           \
            return checked;                                                                                  \
    } while (0)

static bool add_to_digest(void *user, const void *bytes, size_t size) {
    DriverJob *job = user;
    for (size_t i = 0; i < size; i++)
        job->digest = (job->digest ^ ((const uint8_t *)bytes)[i]) * 1099511628211u;
    return true;
}

static offload_status open_model(DriverJob *job) {
    offload_model_options options = {.size = sizeof options,
                                     .context = 128,
                                     .chunk = 8,
                                     .threads = 1,
                                     .device = "cpu",
                                     .no_profile = true};
    return offload_model_open(job->path, &options, &job->model);
}

static offload_status create_sampler(DriverJob *job) {
    offload_sampling sampling = {.size = sizeof sampling};
    CHECK(offload_model_get_sampling(job->model, &sampling));
    sampling.seed = 1;
    return offload_sampler_create(job->model, &sampling, &job->sampler);
}

static offload_status open_and_generate(DriverJob *job) {
    size_t count = 3;
    CHECK(open_model(job));
    CHECK(offload_session_create(job->model, NULL, &job->session));
    CHECK(create_sampler(job));
    if (*job->argument)
        CHECK(offload_tokenize_chat(offload_model_vocab(job->model),
                                    &(offload_chat){.size = sizeof(offload_chat), .request = job->argument},
                                    &job->tokens, &count));
    CHECK(offload_session_prefill(job->session, job->tokens ? job->tokens : (int32_t[]){3, 4, 5}, count));
    for (int i = 0; i < OPEN_TOKENS; i++)
        CHECK(offload_session_decode(
            job->session, offload_sampler_sample(job->sampler, offload_session_logits(job->session))));
    add_to_digest(job, offload_session_logits(job->session), 64 * sizeof(float));
    return offload_session_write(job->session, add_to_digest, job);
}

static offload_status take_turn(DriverJob *job) {
    static const float logits[1024];
    offload_turn_options options = {.size = sizeof options, .request = job->argument, .time = 1};
    offload_event event = {.size = sizeof event};
    size_t count;
    CHECK(offload_turn_create(offload_model_vocab(job->model), &options, &job->turn));
    const int32_t *prompt = offload_turn_prompt(job->turn, &count);
    add_to_digest(job, prompt, count * sizeof *prompt);
    CHECK(create_sampler(job));
    CHECK(offload_sampler_constrain(job->sampler, job->turn, TURN_TOKENS));
    for (int i = 0; i < TURN_TOKENS && event.kind != OFFLOAD_EVENT_END; i++) {
        CHECK(offload_turn_push(job->turn, offload_sampler_sample(job->sampler, logits)));
        while (offload_turn_next_event(job->turn, &event))
            add_to_digest(job, event.text, event.length);
    }
    return OFFLOAD_OK;
}

static offload_status pack(DriverJob *job) {
    offload_pack_options options = {.size = sizeof options, .type = "Q8_0", .threads = 2, .zstd = true};
    offload_pack_info info = {.size = sizeof info};
    CHECK(offload_pack_create(job->path, job->argument, &options, &info));
    add_to_digest(job, &info.content_bytes, sizeof info.content_bytes);
    return offload_pack_verify(job->argument, &options, NULL);
}

static offload_status run(Work *work, DriverJob job, uint64_t *digest) {
    bool own_model = !job.model;
    offload_status status = work(&job);
    *digest = job.digest;
    offload_free(job.tokens);
    offload_sampler_destroy(job.sampler);
    offload_turn_destroy(job.turn);
    offload_session_destroy(job.session);
    if (own_model)
        offload_model_close(job.model);
    return status;
}

static void try_refusing(Work *work, DriverJob job, long request, uint64_t expected) {
    uint64_t digest;
    alarm(PATIENCE_SECONDS);
    long held = allocator_held();
    allocator_refuse(request);
    offload_status status = run(work, job, &digest);
    if (allocator_held() != held)
        printf("%ld: leaks %ld\n", request, allocator_held() - held);
    if (status == OFFLOAD_OK && digest != expected)
        printf("%ld: another result\n", request);
    if (status != OFFLOAD_OK && !strstr(offload_last_error(), "memory") &&
        !strstr(offload_last_error(), "cannot start"))
        printf("%ld: %s\n", request, offload_last_error());
}

typedef struct {
    long first, last, step;
} Range;

/* In a child, so that a crash is one more line and the next child goes on after it. */
static bool try_each(Work *work, DriverJob job, Range range, uint64_t expected) {
    long *request = mmap(NULL, sizeof *request, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (request == MAP_FAILED)
        return false;
    for (*request = range.first; *request <= range.last; *request += range.step) {
        int status;
        if (fork() == 0) {
            for (; *request <= range.last; *request += range.step)
                try_refusing(work, job, *request, expected);
            _exit(0);
        }
        if (wait(&status) < 0)
            return false;
        if (status != 0)
            printf("%ld: %s\n", *request, strsignal(WTERMSIG(status)));
    }
    return true;
}

static void drop_note(void *user, const char *line) {
    (void)user, (void)line;
}

int main(int argc, char **argv) {
    if (argc < 4)
        return 2;
    DriverJob job = {.path = argv[1], .argument = argv[3]};
    Work *work = strcmp(argv[2], "open") == 0   ? open_and_generate
                 : strcmp(argv[2], "turn") == 0 ? take_turn
                                                : pack;
    uint64_t expected;
    setvbuf(stdout, NULL, _IONBF, 0);
    mallopt(M_PERTURB, 0xA5); /* so that memory which is used after being freed shows */
    offload_set_note_handler(drop_note, NULL);
    /* The first run also fills what the libraries keep for good. */
    bool failed = (work == take_turn && open_model(&job)) || run(work, job, &expected);
    allocator_refuse(0);
    if (failed || run(work, job, &expected)) {
        fprintf(stderr, "%s\n", offload_last_error());
        return 1;
    }
    long requests = allocator_requests();
    Range range = {argc > 4 ? strtol(argv[4], NULL, 10) : 1, requests,
                   argc > 5 ? strtol(argv[5], NULL, 10) : 1};
    if (!try_each(work, job, range, expected))
        return 1;
    printf("%ld requests\n", requests);
    return 0;
}
