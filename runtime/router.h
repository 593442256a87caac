/* Turns a router's logits for one token into its choice of experts and their weights. */
#ifndef RUNTIME_ROUTER_H
#define RUNTIME_ROUTER_H

#include <stdbool.h>
#include <stdint.h>

/* An expert's score is the softmax of the logits. */
typedef struct {
    uint32_t experts, top_k;
    bool renormalise; /* the chosen experts' scores are scaled to sum to 1 */
    float scale;      /* and then multiplied by this */
} Router;

enum { MAX_TOP_K = 24, MAX_EXPERTS = 1 << 15 };

/* The best `count` experts, best first, ties going to the lower id. False if a logit is not finite. */
bool router_rank(const Router *router, const float *logits, uint32_t count, uint16_t *ranked);
/* The weights of the first top_k of `ranked`. */
void router_weigh(const Router *router, const float *logits, const uint16_t *ranked, float *weights);
/* One expert's score as a share of another's. */
float router_score_ratio(const float *logits, uint16_t expert, uint16_t other);

#endif
