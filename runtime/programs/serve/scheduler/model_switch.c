#include "runtime/programs/serve/scheduler/model_switch.h"

void model_switch_init(ModelSwitch *models, Queue *queue) {
    *models = (ModelSwitch){.lock = PTHREAD_MUTEX_INITIALIZER, .queue = queue};
    condition_init(&models->changed);
}

ServedModel *model_switch_current(ModelSwitch *models) {
    pthread_mutex_lock(&models->lock);
    ServedModel *current = models->current;
    pthread_mutex_unlock(&models->lock);
    return current;
}

ServedModel *model_switch_latest(ModelSwitch *models) {
    pthread_mutex_lock(&models->lock);
    ServedModel *latest = models->current;
    for (const ModelClaim *claim = models->first; claim; claim = claim->next)
        latest = claim->model;
    pthread_mutex_unlock(&models->lock);
    return latest;
}

/* Returns the link that points to the claim, or the list's last link if it is not there. */
static ModelClaim **find_link(ModelSwitch *models, const ModelClaim *claim) {
    ModelClaim **link = &models->first;
    while (*link && *link != claim)
        link = &(*link)->next;
    return link;
}

/* Takes a claim off the waiting list, and gives it a new state. */
static void decide(ModelSwitch *models, ModelClaim **link, ClaimState state) {
    ModelClaim *claim = *link;
    *link = claim->next;
    claim->state = state;
    models->waiting--;
    if (state == CLAIM_GRANTED)
        models->granted++;
    pthread_cond_broadcast(&models->changed);
}

/* Grants the claims on the current model that no claim on another is ahead of, and unlocks. */
static void grant_and_unlock(ModelSwitch *models) {
    while (models->first && models->first->model == models->current)
        decide(models, &models->first, CLAIM_GRANTED);
    bool switch_due = models->first && models->granted == 0;
    pthread_mutex_unlock(&models->lock);
    if (switch_due)
        queue_wake_engine(models->queue);
}

void model_switch_claim(ModelSwitch *models, ModelClaim *claim, ServedModel *model) {
    pthread_mutex_lock(&models->lock);
    *claim = (ModelClaim){.model = model, .state = CLAIM_FAILED};
    if (models->closed) {
        problem_shutting_down(&claim->problem);
    } else if (models->waiting >= models->queue->capacity) {
        problem_set(&claim->problem, PROBLEM_BUSY,
                    "%zu requests are waiting for a change of model; try again later", models->waiting);
    } else {
        claim->state = CLAIM_WAITING;
        *find_link(models, NULL) = claim;
        models->waiting++;
    }
    grant_and_unlock(models);
}

ClaimState model_switch_await(ModelSwitch *models, const ModelClaim *claim, double seconds) {
    pthread_mutex_lock(&models->lock);
    if (claim->state == CLAIM_WAITING)
        condition_wait(&models->changed, &models->lock, seconds);
    ClaimState state = claim->state;
    pthread_mutex_unlock(&models->lock);
    return state;
}

void model_switch_release(ModelSwitch *models, ModelClaim *claim) {
    pthread_mutex_lock(&models->lock);
    ModelClaim **link = find_link(models, claim);
    if (*link)
        decide(models, link, CLAIM_NONE);
    if (claim->state == CLAIM_GRANTED)
        models->granted--;
    claim->state = CLAIM_NONE;
    grant_and_unlock(models);
}

ServedModel *model_switch_begin(ModelSwitch *models) {
    pthread_mutex_lock(&models->lock);
    ServedModel *next = models->first && models->granted == 0 ? models->first->model : NULL;
    if (next)
        models->current = NULL;
    pthread_mutex_unlock(&models->lock);
    return next;
}

void model_switch_end(ModelSwitch *models, ServedModel *model, const Problem *problem) {
    bool loaded = problem->kind == PROBLEM_NONE;
    pthread_mutex_lock(&models->lock);
    models->current = loaded ? model : NULL;
    for (ModelClaim **link = &models->first; *link;) {
        if ((*link)->model != model) {
            link = &(*link)->next;
            continue;
        }
        (*link)->problem = *problem;
        decide(models, link, loaded ? CLAIM_GRANTED : CLAIM_FAILED);
    }
    pthread_mutex_unlock(&models->lock);
}

void model_switch_close(ModelSwitch *models) {
    pthread_mutex_lock(&models->lock);
    models->closed = true;
    while (models->first) {
        problem_shutting_down(&models->first->problem);
        decide(models, &models->first, CLAIM_FAILED);
    }
    pthread_mutex_unlock(&models->lock);
}
