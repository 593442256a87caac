/* Top-k routing, with a block for each token. */
#include "kernels/cuda/fused/chain.cuh"

static __global__ void __launch_bounds__(MAX_RUN_THREADS)
    route_tokens(const __grid_constant__ RouteStep step) {
    route_token(step.ranking[blockIdx.x], step.ranking.columns / 2, step.logits[blockIdx.x],
                step.merits[blockIdx.x], step.router);
}

static void route(Device *device, Buffer ranking, Buffer logits, Buffer merits, const Router *router) {
    static_assert((uint32_t)MAX_RANKED <= WARP, "a block has a thread for each place");
    Cuda *cuda = cuda_of(device);
    static_assert(2 * MAX_EXPERTS <= KEPT_VALUES, "both of a router's arrays fit");
    cuda_make_room_to_keep(cuda, 2, router->experts);
    Router staged = *router;
    if (router->bias)
        staged.bias = cuda_keep(cuda, router->bias, router->experts);
    if (router->expert_scales)
        staged.expert_scales = cuda_keep(cuda, router->expert_scales, router->experts);
    uint32_t threads = min_u64(round_up(router->experts, WARP), MAX_RUN_THREADS);
    RouteStep step = {rows_of(cuda, ranking), rows_of(cuda, logits), rows_of(cuda, merits), staged};
    if (ranking.rows != 1 || !cuda_hold(cuda, step, router->experts, threads))
        launch<route_tokens>(cuda, {dim3(ranking.rows), threads, sizeof(RouteMemory)}, step);
    /* Any later routers before the download are those of the look-ahead. */
    InputCopy *copy = &cuda->input_copy;
    if (!copy->wanted.memory)
        copy->wanted = copy->last_multiplied;
}

void cuda_fill_routing(DeviceOps *ops) {
    ops->route = route;
}
