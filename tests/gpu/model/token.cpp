#include "tests/gpu/model/token.h"

#include <vector>

#include "kernels/cuda/state.cuh"
#include "tests/gpu/model/machine.h"

static Cuda *cuda;
static GraphOps real;
static std::vector<TokenRole> roles; /* by recorded launch */
static std::vector<double> post_times, answer_times;
static size_t replayed;

static TokenRole &role_at(size_t launch) {
    if (launch >= roles.size())
        roles.resize(launch + 1);
    return roles[launch];
}

bool token_add_work(double seconds) {
    if (cuda->recording.state == RECORDING)
        role_at(cuda->recording.count).seconds += seconds;
    return cuda->recording.state == RECORDING;
}

TokenRole token_next_role() {
    bool is_recorded = cuda && cuda->recording.state == SERVING && replayed < cuda->recording.count;
    return is_recorded ? role_at(replayed++) : TokenRole();
}

void token_note_post(int layer, double time) {
    post_times[layer] = time;
}

double token_answer_time(int layer) {
    return answer_times[layer];
}

double token_show_posts() {
    uint32_t &posted = cuda->recording.mailbox->posted;
    double unseen =
        posted < post_times.size() && cuda->recording.state == SERVING ? post_times[posted] : INFINITY;
    while (posted < post_times.size() && post_times[posted] <= modelled.now)
        posted++;
    return unseen;
}

static void begin(Gpu *gpu) {
    real.begin(gpu);
    roles.clear();
    post_times.clear();
    answer_times.clear();
    replayed = 0;
}

static void add_expert_work(size_t launch, size_t bytes) {
    role_at(launch).runs_experts = true;
    role_at(launch).seconds += (double)bytes / modelled.constants.vram_rate;
}

/* The table cannot change during the token, so all but the time of the post is known already. */
static void start_experts(Gpu *gpu, const SlotExperts *experts) {
    Recording *recording = &cuda->recording;
    uint32_t layer = recording->layers;
    real.start_experts(gpu, experts);
    if (recording->layers == layer)
        return;
    float *ranking = recording->mailbox->rankings[layer];
    memset(ranking, 0, sizeof recording->mailbox->rankings[layer]);
    routes_deliver(ranking, experts->ranking);
    uint32_t missed = 0;
    for (uint32_t rank = 0; rank < experts->top_k; rank++)
        if (!((const void *const *)experts->table)[(size_t)ranking[rank]])
            missed |= 1u << rank;
    recording->mailbox->missed[layer] = missed;
    post_times.push_back(INFINITY);
    answer_times.push_back(missed ? INFINITY : 0);

    size_t hits = experts->top_k - __builtin_popcount(missed);
    size_t first = recording->after_post[layer];
    role_at(first).posted_layer = (int)layer;
    add_expert_work(first,
                    hits * (matrix_bytes(experts->up) + (experts->gate ? matrix_bytes(experts->gate) : 0)));
    add_expert_work(first + 1, hits * matrix_bytes(experts->down));
    if (missed)
        role_at(first - 1).seconds +=
            experts->input.values.columns * sizeof(float) / modelled.constants.bus_rate;
}

static void sum_experts(Gpu *gpu, Buffer sum) {
    Recording *recording = &cuda->recording;
    real.sum_experts(gpu, sum);
    if (recording->spoilt)
        return;
    int layer = (int)recording->layers - 1;
    double bytes = sum.columns * sizeof(float);
    TokenRole &role = role_at(recording->count);
    role.awaited_layer = layer;
    role.seconds += bytes / modelled.constants.vram_rate;
    if (recording->mailbox->missed[layer])
        role.seconds += bytes / modelled.constants.bus_rate;
}

/* The GPU takes as long to notice an answer as it takes to start a launch. */
static void answer(Gpu *gpu, const float *row) {
    real.answer(gpu, row);
    double &time = answer_times[cuda->recording.awaited - 1];
    time = fmin(time, modelled.now + modelled.constants.start_latency);
}

static Status end(Gpu *gpu, bool *completed) {
    for (size_t layer = 0; layer < answer_times.size(); layer++) {
        if (answer_times[layer] < INFINITY)
            continue;
        answer_times[layer] = modelled.now;
        cuda->recording.mailbox->gave_up = true;
    }
    return real.end(gpu, completed);
}

void token_wrap_operations(Cuda *opened) {
    cuda = opened;
    GraphOps *ops = &cuda->graph_ops;
    real = *ops;
    ops->begin = begin;
    ops->start_experts = start_experts;
    ops->sum_experts = sum_experts;
    ops->answer = answer;
    ops->end = end;
}
