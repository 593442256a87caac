/* Turns a router's logits for one token into its choice of experts and their weights. */
#ifndef KERNELS_ROUTER_H
#define KERNELS_ROUTER_H

#include <stdbool.h>
#include <stdint.h>

typedef enum { SCORE_SOFTMAX, SCORE_SIGMOID, SCORE_SQRT_SOFTPLUS } Scoring;

/* An expert's score gives its weight. Its merit, the score plus any bias, decides whether it is chosen. */
typedef struct {
    uint32_t experts, top_k;
    bool renormalise; /* the chosen experts' scores are scaled to sum to 1 */
    float scale;      /* and then multiplied by this */
    Scoring scoring;
    /* With several groups of consecutive experts, only those of the best top_groups can be chosen. A group
     * ranks by its best merit under softmax, and otherwise by the sum of its best two. */
    uint32_t groups, top_groups;
    const float *bias;          /* by expert; or NULL */
    const float *expert_scales; /* further factors of the weights, by expert; or NULL */
    const uint16_t *table;      /* if not NULL, each token id's top_k experts: the scores only weigh them */
} Router;

enum { MAX_TOP_K = 24, MAX_RANKED = 32, MAX_EXPERTS = 1 << 15, MAX_GROUPS = 256 };

/* Writes the best `count` experts to `ranked`, best first, with ties going to the lower id. `merits` receives
 * a value for each expert. Returns false if a logit or a bias is not finite. */
bool router_rank(const Router *router, const float *logits, float *merits, uint32_t count, uint16_t *ranked);
/* Copies a token's top_k experts from the router's table. Returns false if one of them does not exist. */
bool router_look_up(const Router *router, int32_t token, uint16_t *chosen);
/* Computes the weights of the first top_k experts of `chosen`. Returns false if one is not finite. */
bool router_weigh(const Router *router, const float *logits, const uint16_t *chosen, float *weights);
/* Returns how near `expert` came to `better`, which ranks above it: 1 for a tie, and down to 0. */
float router_nearness(const Router *router, const float *logits, const float *merits, uint16_t expert,
                      uint16_t better);

#endif
