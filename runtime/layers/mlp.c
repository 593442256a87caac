#include "runtime/layers/mlp.h"

const MlpNames dense_mlp_names = {"ffn_gate|mlp.gate_proj", "ffn_up|mlp.up_proj", "ffn_down|mlp.down_proj",
                                  NULL};
const MlpNames gated_shared_expert_names = {.gate = "ffn_gate_shexp|mlp.shared_expert.gate_proj",
                                            .up = "ffn_up_shexp|mlp.shared_expert.up_proj",
                                            .down = "ffn_down_shexp|mlp.shared_expert.down_proj",
                                            .output_gate = "ffn_gate_inp_shexp|mlp.shared_expert_gate"};

typedef struct {
    Layer layer;
    Matrix gate, up, down;
    Activation activation;
    Matrix output_gate; /* has no rows if there is none */
} Mlp;

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const Mlp *mlp = (const Mlp *)layer;
    Operand input = pass_operand(pass, in);
    Operand inner = pass_operand(pass, pass_buffer(pass, in.rows, mlp->up.rows));
    Buffer gates = pass_buffer(pass, in.rows, mlp->output_gate.rows);
    if (pass_is_measuring(pass))
        return STATUS_OK;

    Device *device = pass->device;
    bool gated = mlp->output_gate.rows > 0;
    Product first[] = {
        {.weights = &mlp->up, .gate = &mlp->gate, .activation = mlp->activation, .out = inner.values},
        {.weights = &mlp->output_gate, .out = gates}};
    device->ops->multiply(device, &input, first, gated ? 2 : 1);
    device->ops->multiply(device, &inner, &(Product){.weights = &mlp->down, .out = out}, 1);
    if (gated)
        device->ops->sigmoid_gate(device, out, gates);
    pass_add_time(pass, WORK_DENSE);
    return STATUS_OK;
}

const Layer *mlp_create(NetworkBuilder *builder, const MlpSpec *spec) {
    Mlp *mlp = builder_allocate(builder, sizeof *mlp);
    if (!mlp)
        return NULL;
    mlp->layer.forward = forward;
    mlp->activation = spec->activation;
    const MlpNames *names = spec->names;
    uint32_t width = spec->width, stored_width = weights_row_count(builder, names->up);
    uint32_t inner_width = stored_width ? stored_width : max_u64(spec->inner_width, 1);
    weights_matrix(builder, names->up, inner_width, width, &mlp->up);
    weights_matrix(builder, names->gate, inner_width, width, &mlp->gate);
    weights_matrix(builder, names->down, width, inner_width, &mlp->down);
    if (names->output_gate)
        weights_matrix(builder, names->output_gate, 1, width, &mlp->output_gate);
    return &mlp->layer;
}
