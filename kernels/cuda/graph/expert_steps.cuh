/* The two steps of a chain that surround a recorded layer's experts. The first writes the jobs of the GEMV,
 * which is otherwise the host's work, and posts the layer. The second waits for the host if it must, and
 * sums. */
#ifndef KERNELS_CUDA_GRAPH_EXPERT_STEPS_CUH
#define KERNELS_CUDA_GRAPH_EXPERT_STEPS_CUH

#include "kernels/cuda/products.cuh"

/* A driver resets a GPU that has a display once a kernel has run for two seconds. */
enum : uint32_t { ANSWER_TIMEOUT_NANOSECONDS = 1000000000, POLL_NANOSECONDS = 500 };

/* Job i is for the expert of rank i. A job that has no rows does nothing. */
struct LayerJobs {
    ProductJob ups[MAX_TOP_K], downs[MAX_TOP_K];
    uint32_t missed;
    bool damaged;
};

INLINE uint64_t gpu_nanoseconds() {
#ifdef __CUDACC__
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
#else
    return sim::nanoseconds();
#endif
}

struct PostStep {
    Rows ranking;
    uint32_t top_k, experts, layer, width;
    const uint8_t *const *table;
    const uint8_t *slot;
    ProductJob up, down;      /* of expert 0 at rank 0, if it lay in `slot` */
    uint32_t bias_strides[3]; /* of up, gate and down */
    const float *input;
    LayerJobs *jobs;
    Mailbox *mailbox;

    /* Moves a copy of one of the two jobs to another slot, expert and rank. */
    __device__ void place_job(ProductJob &job, const uint8_t *own_slot, uint32_t expert,
                              const uint32_t *strides) const {
        KEEP_LOOP
        for (uint32_t i = 0; i < job.matrix_count; i++) {
            UNROLL
            for (uint32_t plane = 0; plane < PLANE_COUNT; plane++)
                if (job.matrices[i].planes[plane])
                    job.matrices[i].planes[plane] = own_slot + (job.matrices[i].planes[plane] - slot);
            if (job.biases[i])
                job.biases[i] += (size_t)expert * strides[i];
        }
        job.out += (size_t)lane_index() * job.out_stride;
    }

    /* One warp does this, with a lane for each rank. */
    __device__ void write_jobs() const {
        uint32_t rank = lane_index();
        float id = rank < top_k ? ranking[0][rank] : 0;
        bool damaged = __ballot_sync(ALL_LANES, !(id >= 0 && id < (float)experts)) != 0;
        bool is_chosen = rank < top_k && !damaged;
        const uint8_t *own_slot = is_chosen ? table[(uint32_t)id] : NULL;
        uint32_t missed = __ballot_sync(ALL_LANES, is_chosen && !own_slot);
        if (rank == 0) {
            jobs->missed = missed;
            jobs->damaged = damaged;
            mailbox->missed[layer] = missed;
        }
        if (own_slot) {
            jobs->ups[rank] = up;
            jobs->downs[rank] = down;
            place_job(jobs->ups[rank], own_slot, (uint32_t)id, bias_strides);
            place_job(jobs->downs[rank], own_slot, (uint32_t)id, bias_strides + 2);
            jobs->downs[rank].first_row = rank;
            jobs->downs[rank].near_factors[0] = ranking[0][ranking.columns / 2 + rank];
        } else if (rank < top_k) {
            jobs->ups[rank].rows = 0;
            jobs->downs[rank].rows = 0;
        }
    }

    __device__ void run() const {
        static_assert((uint32_t)MAX_TOP_K <= WARP, "a warp has a lane for each rank");
        if (warp_index() == 0)
            write_jobs();
        for (uint32_t i = threadIdx.x; i < ranking.rows * ranking.columns; i += blockDim.x)
            mailbox->rankings[layer][i] = ranking[i / ranking.columns][i % ranking.columns];
        __syncthreads();
        if (jobs->missed != 0)
            for (uint32_t i = threadIdx.x; i < width; i += blockDim.x)
                mailbox->input[i] = input[i];
        __syncthreads();
        /* After the barrier, the fence also covers what the other threads wrote. */
        if (threadIdx.x == 0) {
            __threadfence_system();
            *(volatile uint32_t *)&mailbox->posted = layer + 1;
        }
    }
};

struct ExpertSumStep {
    float *sum;
    uint32_t top_k, layer, width;
    const LayerJobs *jobs;
    volatile Mailbox *mailbox;

    /* The host answers before it stops, so the answer is looked for once more before giving up. Once one wait
     * has given up, the token is lost, and the others give up at once. */
    __device__ void await_answer() const {
        uint64_t start = gpu_nanoseconds();
        while (mailbox->answered != layer + 1 && !mailbox->stopped && !mailbox->gave_up &&
               gpu_nanoseconds() - start < ANSWER_TIMEOUT_NANOSECONDS)
            __nanosleep(POLL_NANOSECONDS);
        __threadfence_system();
        if (mailbox->answered != layer + 1)
            mailbox->gave_up = true;
        __threadfence_system();
    }

    __device__ void run() const {
        uint32_t missed = jobs->missed;
        if (missed != 0 && threadIdx.x == 0)
            await_answer();
        __syncthreads();
        KEEP_LOOP
        for (uint32_t column = threadIdx.x; column < width; column += blockDim.x) {
            float answer = missed != 0 ? mailbox->answer[column] : 0;
            float total = jobs->damaged ? NAN : 0;
            UNROLL_4
            for (uint32_t rank = 0; rank < top_k; rank++)
                if (jobs->downs[rank].rows > 0)
                    total += jobs->downs[rank].out[column];
            sum[column] = total + answer;
        }
    }
};

#endif
