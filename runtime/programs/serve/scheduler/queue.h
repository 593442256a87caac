/* The queue through which connections hand jobs to the engine and get their replies back. A job belongs to
 * its connection; the engine borrows it from queue_take until queue_finish. */
#ifndef RUNTIME_PROGRAMS_SERVE_SCHEDULER_QUEUE_H
#define RUNTIME_PROGRAMS_SERVE_SCHEDULER_QUEUE_H

#include <pthread.h>
#include <stdatomic.h>

#include "runtime/programs/serve/api/reply.h"

typedef struct Job Job;

struct Job {
    const Request *request;
    offload_turn *turn;
    const int32_t *prompt;
    size_t prompt_count;
    uint32_t choice;   /* the job is submitted once for each of the request's choices */
    bool more_choices; /* if set, the request keeps its place in the queue's capacity after this choice */
    unsigned long number;
    atomic_bool cancelled;

    /* The engine writes these, and the connection reads them once the job is done. */
    Outcome outcome;
    Problem problem;
    Blob generated; /* of int32_t */

    /* These are under the queue's lock. */
    Blob pieces;
    bool done;
    unsigned overtaken;
    pthread_cond_t changed;
    Job *next;
};

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    Job *first;
    size_t waiting, running;
    size_t between_choices; /* requests whose next choice is about to be submitted */
    size_t capacity;        /* for those three together */
    unsigned long submitted, refused;
    bool closed;
} Queue;

typedef struct {
    size_t waiting, running;
    unsigned long submitted, refused;
} QueueCounts;

/* A condition variable whose timeouts follow the monotonic clock, so that setting the time does no harm. */
void condition_init(pthread_cond_t *condition);
void condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, double seconds);

void queue_init(Queue *queue, size_t capacity);
QueueCounts queue_counts(Queue *queue);

/* ---- For connections ---- */

bool queue_submit(Queue *queue, Job *job, Problem *problem);
/* Submits a job that is done and had `more_choices` again, once its prompt and turn are the next choice's. It
 * fails only if the server is shutting down. */
bool queue_submit_next(Queue *queue, Job *job, bool more_choices, Problem *problem);
/* Waits a while for pieces and adds them to the reply. Returns true once the job is done. */
bool queue_receive(Queue *queue, Job *job, double seconds, Reply *reply);
/* Cancels the job, and waits until the engine has let go of it. Call it for every job that was submitted. */
void queue_withdraw(Queue *queue, Job *job);
/* Ends a queue_await early. */
void queue_wake_engine(Queue *queue);

/* ---- For the engine ---- */

typedef bool JobFits(void *user, const Job *job);

/* Takes the first waiting job that fits, or returns NULL. A job that does not fit is overtaken only a few
 * times. */
Job *queue_take(Queue *queue, JobFits *fits, void *user);
/* Waits a while for a job, and returns whether one is waiting. */
bool queue_await(Queue *queue, double seconds);
/* Passes a piece of the reply to the connection. Returns false if there is no memory for it. */
bool queue_deliver(Queue *queue, Job *job, const ReplyPiece *piece);
void queue_finish(Queue *queue, Job *job);
/* Fails the waiting jobs, and with `closing` refuses later ones. */
void queue_fail_waiting(Queue *queue, const Problem *problem, bool closing);

#endif
