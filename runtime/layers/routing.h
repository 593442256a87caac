/* An MoE layer's router at work: it chooses the experts, and tells the cache what this layer needs and what
 * later ones may. */
#ifndef RUNTIME_LAYERS_ROUTING_H
#define RUNTIME_LAYERS_ROUTING_H

#include "runtime/layers/linear.h"
#include "runtime/layers/moe.h"

typedef struct RoutingLayer {
    Router router;
    Linear scorer;
    const Layer *from_stream;
    const Network *network;
    uint32_t index;  /* among the MoE layers */
    int model_layer; /* for messages */
    const struct RoutingLayer *next;
} RoutingLayer;

typedef struct {
    uint16_t *routes; /* tokens x top_k */
    float *weights;   /* likewise */
    Buffer logits, merits;
    /* What the device's `route` gives: the tokens' own rows, then those of later layers' routers. */
    Buffer ranking;
    float *host_ranking;
    Operand early;                       /* the stream's last rows, as a later layer would see them now */
    uint32_t early_rows[MAX_LOOK_AHEAD]; /* by distance, where its ranking starts; 0 if it has none yet */
} Choices;

/* Before the layer's experts are added to the network. `routing` lies in memory from builder_allocate. */
void routing_init(RoutingLayer *routing, Builder *builder, const MoeSpec *spec);
/* Call these when measuring too. The first has the cache begin the layer. */
Status routing_choose(const RoutingLayer *routing, Pass *pass, const Operand *input, Choices *choices);
Status routing_look_ahead(const RoutingLayer *routing, Pass *pass, const Choices *choices);

#endif
