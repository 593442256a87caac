#include "runtime/layers/mlp.h"

const MlpNames dense_mlp_names = {.gate = "ffn_gate|mlp.gate_proj",
                                  .up = "ffn_up|mlp.up_proj",
                                  .down = "ffn_down|mlp.down_proj",
                                  .output_gate = NULL};
const MlpNames gated_shared_expert_names = {.gate = "ffn_gate_shexp|mlp.shared_expert.gate_proj",
                                            .up = "ffn_up_shexp|mlp.shared_expert.up_proj",
                                            .down = "ffn_down_shexp|mlp.shared_expert.down_proj",
                                            .output_gate = "ffn_gate_inp_shexp|mlp.shared_expert_gate"};

typedef struct {
    Layer layer;
    Matrix gate, up, down;
    bool fused; /* `up` holds the gate's rows and then its own */
    Activation activation;
    Matrix output_gate; /* has no rows if there is none */
} Mlp;

typedef struct {
    Operand input, inner;
    Buffer gates;
} MlpScratch;

static MlpScratch take_scratch(const Mlp *mlp, Scratch *scratch, Buffer in) {
    MlpScratch taken;
    taken.input = scratch_operand(scratch, in);
    taken.inner = scratch_new_operand(scratch, in.rows, mlp->down.columns);
    taken.gates = scratch_buffer(scratch, in.rows, mlp->output_gate.rows);
    return taken;
}

static void measure(const Layer *layer, Scratch *scratch, Buffer in) {
    take_scratch((const Mlp *)layer, scratch, in);
}

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const Mlp *mlp = (const Mlp *)layer;
    MlpScratch work = take_scratch(mlp, &pass->scratch, in);
    Device *device = pass->device;
    bool gated = mlp->output_gate.rows > 0;
    uint32_t inner_width = mlp->down.columns;
    Matrix gate = mlp->fused ? matrix_rows(&mlp->up, 0, inner_width) : mlp->gate;
    Matrix up = mlp->fused ? matrix_rows(&mlp->up, inner_width, inner_width) : mlp->up;
    Product first[] = {{.weights = &up,
                        .gate = gate.rows > 0 ? &gate : NULL,
                        .activation = mlp->activation,
                        .out = work.inner.values},
                       {.weights = &mlp->output_gate, .out = work.gates}};
    Product down = {.weights = &mlp->down, .out = out};
    device_multiply_twice(device,
                          (ProductList){.input = &work.input, .products = first, .count = gated ? 2 : 1},
                          (ProductList){.input = &work.inner, .products = &down, .count = 1});
    if (gated)
        device->ops->sigmoid_gate(device, out, work.gates);
    pass_add_time(pass, WORK_DENSE);
    return STATUS_OK;
}

Activation mlp_read_situ(NetworkBuilder *builder, const char *gate_cap_keys, const char *value_cap_keys) {
    Activation situ = {.function = ACTIVATION_SITU};
    situ.gate_cap = config_real_or(builder, gate_cap_keys, 0);
    situ.value_cap = config_real_or(builder, value_cap_keys, 0);
    if (situ.gate_cap <= 0)
        builder_fail(builder, STATUS_DAMAGED, "SiTU needs a positive %s", gate_cap_keys);
    if (situ.value_cap < 0)
        builder_fail(builder, STATUS_DAMAGED, "its %s must not be negative", value_cap_keys);
    return situ;
}

const Layer *mlp_create(NetworkBuilder *builder, const MlpSpec *spec) {
    Mlp *mlp = builder_allocate(builder, sizeof *mlp);
    if (!mlp)
        return NULL;
    mlp->layer = (Layer){.forward = forward, .measure = measure};
    mlp->activation = spec->activation;
    const MlpNames *names = spec->names;
    uint32_t width = spec->width;
    mlp->fused = names->gate_up != NULL;
    const char *up_names = mlp->fused ? names->gate_up : names->up;
    uint32_t stacked = mlp->fused ? 2 : 1;
    uint32_t stored_width = weights_row_count(builder, up_names) / stacked;
    uint32_t inner_width = stored_width ? stored_width : max_u64(spec->inner_width, 1);
    weights_matrix(builder, up_names, stacked * inner_width, width, &mlp->up);
    if (names->gate)
        weights_matrix(builder, names->gate, inner_width, width, &mlp->gate);
    weights_matrix(builder, names->down, width, inner_width, &mlp->down);
    if (names->output_gate)
        weights_matrix(builder, names->output_gate, 1, width, &mlp->output_gate);
    return &mlp->layer;
}
