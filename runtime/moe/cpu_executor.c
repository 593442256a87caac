/* In a layer on the CPU, each expert is multiplied where it lies in its slot, as soon as it arrives. */
#include "runtime/moe/executors.h"

static void run_arrivals(void *worker, const Arrival *arrivals, uint32_t count) {
    expert_worker_run(worker, arrivals, count);
}

static Status run(const Experts *experts, Pass *pass, const Operand *input, const ExpertBatch *batch) {
    ExpertWorker worker = expert_worker(experts, pass, input, batch);
    return experts_await(pass, run_arrivals, &worker);
}

const ExpertExecutor cpu_expert_executor = {.run = run};
