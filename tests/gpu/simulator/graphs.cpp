/* Graphs of kernels, and launches of a kernel that is known only by its address. */
#include <deque>
#include <map>
#include <vector>

#include "tests/gpu/simulator/sim.h"

using namespace sim;

struct KnownKernel {
    const char *name;
    BoundKernel (*bind)(void **arguments);
};

struct GraphKernel {
    const void *function;
    cudaLaunchConfig_t config;
    BoundKernel bound;
};

struct SimGraphNode {
    size_t index;
    GraphKernel kernel;
};

struct SimGraph {
    std::deque<SimGraphNode> nodes;
};

/* It has its own copy of each node, and can be updated only while its graph exists. */
struct SimExecutableGraph {
    const SimGraph *graph;
    std::vector<GraphKernel> kernels;
};

/* Kernels are registered while the program's constructors run, in any order. */
static std::map<const void *, KnownKernel> &known_kernels() {
    static std::map<const void *, KnownKernel> kernels;
    return kernels;
}

void sim::register_kernel(const void *kernel, const char *name, BoundKernel (*bind)(void **arguments)) {
    known_kernels()[kernel] = {name, bind};
}

static GraphKernel describe(const cudaKernelNodeParams &parameters) {
    auto found = known_kernels().find(parameters.func);
    if (found == known_kernels().end())
        fail("a launch names a function that is no kernel");
    cudaLaunchConfig_t config = {parameters.gridDim, parameters.blockDim, parameters.sharedMemBytes, nullptr,
                                 found->second.name};
    return {parameters.func, config, found->second.bind(parameters.kernelParams)};
}

static cudaError_t launch_in(cudaStream_t stream, const GraphKernel &kernel, bool in_graph) {
    cudaLaunchConfig_t config = kernel.config;
    config.stream = stream;
    config.in_graph = in_graph;
    return launch(config, kernel.function, kernel.bound.first_argument, kernel.bound.thread);
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
    return launch_in(
        stream, describe({(void *)kernel, grid, block, (unsigned)shared_bytes, arguments, nullptr}), false);
}

cudaError_t cudaGraphCreate(cudaGraph_t *graph, unsigned) {
    *graph = new SimGraph();
    return context_status();
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t *node, cudaGraph_t graph,
                                   const cudaGraphNode_t *dependencies, size_t dependency_count,
                                   const cudaKernelNodeParams *parameters) {
    bool follows_last = graph->nodes.empty()
                            ? dependency_count == 0
                            : dependency_count == 1 && dependencies[0] == &graph->nodes.back();
    if (!follows_last)
        fail("only graphs in which each node depends on the one before are modelled");
    note_graph_call();
    graph->nodes.push_back({graph->nodes.size(), describe(*parameters)});
    *node = &graph->nodes.back();
    return context_status();
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long) {
    if (injected_failure("graph"))
        return cudaErrorNotSupported;
    note_graph_call();
    sim_counters()->graph_builds++;
    *executable = new SimExecutableGraph{graph, {}};
    for (const SimGraphNode &node : graph->nodes)
        (*executable)->kernels.push_back(node.kernel);
    return context_status();
}

/* A lost update leaves the node as it was. */
cudaError_t cudaGraphExecKernelNodeSetParams(cudaGraphExec_t executable, cudaGraphNode_t node,
                                             const cudaKernelNodeParams *parameters) {
    const std::deque<SimGraphNode> &nodes = executable->graph->nodes;
    if (node->index >= nodes.size() || &nodes[node->index] != node)
        fail("a node of another graph is updated");
    note_graph_call();
    sim_counters()->graph_updates++;
    if (!injected_failure("update"))
        executable->kernels[node->index] = describe(*parameters);
    return context_status();
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    delete executable;
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    note_graph_call();
    sim_counters()->graph_launches++;
    for (const GraphKernel &kernel : executable->kernels)
        if (cudaError_t error = launch_in(stream, kernel, true))
            return error;
    return cudaSuccess;
}
