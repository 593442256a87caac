/* Decides when the server changes models. A request claims its model before it is tokenized, and keeps the
 * claim until its reply is written. The model is replaced only while nobody holds a claim.
 *
 * Claims are granted in the order of their arrival, so that a busy model cannot starve another. The exception
 * saves switches: once a model is loaded, all who are waiting for it get it. */
#ifndef RUNTIME_PROGRAMS_SERVE_SCHEDULER_MODEL_SWITCH_H
#define RUNTIME_PROGRAMS_SERVE_SCHEDULER_MODEL_SWITCH_H

#include "runtime/programs/serve/scheduler/catalog.h"
#include "runtime/programs/serve/scheduler/queue.h"

typedef enum { CLAIM_NONE, CLAIM_WAITING, CLAIM_GRANTED, CLAIM_FAILED } ClaimState;

typedef struct ModelClaim ModelClaim;

/* Starts zeroed. Its members are under the switch's lock. */
struct ModelClaim {
    ServedModel *model;
    ClaimState state;
    Problem problem; /* why it failed */
    ModelClaim *next;
};

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    Queue *queue;         /* on which the engine waits while it is idle */
    ServedModel *current; /* perhaps asleep; NULL during a switch, and after one that failed */
    ModelClaim *first;    /* of those that wait */
    size_t waiting, granted;
    bool closed;
} ModelSwitch;

/* As many claims may wait as the queue has room for requests. */
void model_switch_init(ModelSwitch *models, Queue *queue);
ServedModel *model_switch_current(ModelSwitch *models);
/* Returns the model of the last waiting claim, or else the current one. Claiming it adds no switch. */
ServedModel *model_switch_latest(ModelSwitch *models);

/* ---- For connections ---- */

void model_switch_claim(ModelSwitch *models, ModelClaim *claim, ServedModel *model);
/* Waits a while for the claim to be granted or to fail, and returns its state. */
ClaimState model_switch_await(ModelSwitch *models, const ModelClaim *claim, double seconds);
/* Takes a claim in any state. */
void model_switch_release(ModelSwitch *models, ModelClaim *claim);

/* ---- For the engine ---- */

/* Returns the model to load if a switch is due, and otherwise NULL. */
ServedModel *model_switch_begin(ModelSwitch *models);
/* Grants the claims on the model, or fails them if `problem` is set. */
void model_switch_end(ModelSwitch *models, ServedModel *model, const Problem *problem);
/* Fails the waiting claims and all later ones. */
void model_switch_close(ModelSwitch *models);

#endif
