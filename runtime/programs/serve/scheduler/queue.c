#include "runtime/programs/serve/scheduler/queue.h"

#include <string.h>
#include <time.h>

/* How often smaller jobs may pass one that does not fit. More would use the context better, and delay it
 * longer. */
enum { MAX_OVERTAKEN = 8 };

/* In a job's `pieces`, each header is followed by the name with its NUL, and then by the data. */
typedef struct {
    PieceKind kind;
    size_t name_bytes, length;
} PieceHeader;

void condition_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, double seconds) {
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    int64_t nanoseconds = until.tv_nsec + (int64_t)(seconds * 1e9);
    until.tv_sec += nanoseconds / 1000000000;
    until.tv_nsec = nanoseconds % 1000000000;
    pthread_cond_timedwait(condition, lock, &until);
}

void queue_init(Queue *queue, size_t capacity) {
    *queue = (Queue){.lock = PTHREAD_MUTEX_INITIALIZER, .capacity = capacity};
    condition_init(&queue->changed);
}

QueueCounts queue_counts(Queue *queue) {
    pthread_mutex_lock(&queue->lock);
    QueueCounts counts = {.waiting = queue->waiting,
                          .running = queue->running,
                          .submitted = queue->submitted,
                          .refused = queue->refused};
    pthread_mutex_unlock(&queue->lock);
    return counts;
}

/* Returns the link that points to the job, or the last link if it is not waiting. */
static Job **find_link(Queue *queue, const Job *job) {
    Job **link = &queue->first;
    while (*link && *link != job)
        link = &(*link)->next;
    return link;
}

static Job *unlink_job(Queue *queue, Job **link) {
    Job *job = *link;
    *link = job->next;
    queue->waiting--;
    return job;
}

static void append_job(Queue *queue, Job *job) {
    *find_link(queue, NULL) = job;
    job->next = NULL;
    queue->waiting++;
    pthread_cond_signal(&queue->changed);
}

static void mark_done(Queue *queue, Job *job) {
    job->done = true;
    if (job->more_choices)
        queue->between_choices++;
    pthread_cond_signal(&job->changed);
}

bool queue_submit(Queue *queue, Job *job, Problem *problem) {
    pthread_mutex_lock(&queue->lock);
    bool accepted =
        !queue->closed && queue->waiting + queue->running + queue->between_choices < queue->capacity;
    if (accepted) {
        condition_init(&job->changed);
        queue->submitted++;
        job->number = queue->submitted;
        append_job(queue, job);
    } else if (queue->closed) {
        problem_shutting_down(problem);
    } else {
        queue->refused++;
        problem_set(problem, PROBLEM_BUSY, "the queue is full, with %zu requests under way; try again later",
                    queue->capacity);
    }
    pthread_mutex_unlock(&queue->lock);
    return accepted;
}

bool queue_submit_next(Queue *queue, Job *job, bool more_choices, Problem *problem) {
    blob_free(&job->generated);
    pthread_mutex_lock(&queue->lock);
    bool accepted = !queue->closed;
    if (accepted) {
        queue->between_choices--;
        job->choice++;
        job->more_choices = more_choices;
        job->done = false;
        job->overtaken = 0;
        job->outcome = (Outcome){0};
        append_job(queue, job);
    }
    pthread_mutex_unlock(&queue->lock);
    return accepted || problem_shutting_down(problem);
}

bool queue_receive(Queue *queue, Job *job, double seconds, Reply *reply) {
    pthread_mutex_lock(&queue->lock);
    if (!job->done && job->pieces.length == 0)
        condition_wait(&job->changed, &queue->lock, seconds);
    Blob pieces = job->pieces;
    job->pieces = (Blob){0};
    bool done = job->done;
    pthread_mutex_unlock(&queue->lock);
    for (size_t at = 0; at < pieces.length;) {
        PieceHeader header;
        memcpy(&header, pieces.data + at, sizeof header);
        const char *name = pieces.data + at + sizeof header;
        reply_add(reply, &(ReplyPiece){.kind = header.kind,
                                       .data = name + header.name_bytes,
                                       .length = header.length,
                                       .name = name});
        at += sizeof header + header.name_bytes + header.length;
    }
    blob_free(&pieces);
    return done;
}

void queue_withdraw(Queue *queue, Job *job) {
    job->cancelled = true;
    pthread_mutex_lock(&queue->lock);
    Job **link = find_link(queue, job);
    if (*link)
        mark_done(queue, unlink_job(queue, link));
    while (!job->done)
        pthread_cond_wait(&job->changed, &queue->lock);
    if (job->more_choices)
        queue->between_choices--;
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_destroy(&job->changed);
    blob_free(&job->pieces);
    blob_free(&job->generated);
}

void queue_wake_engine(Queue *queue) {
    pthread_mutex_lock(&queue->lock);
    pthread_cond_signal(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
}

Job *queue_take(Queue *queue, JobFits *fits, void *user) {
    pthread_mutex_lock(&queue->lock);
    Job *job = queue->first;
    while (job && !fits(user, job))
        job = job->overtaken < MAX_OVERTAKEN ? job->next : NULL;
    if (job) {
        for (Job *earlier = queue->first; earlier != job; earlier = earlier->next)
            earlier->overtaken++;
        unlink_job(queue, find_link(queue, job));
        queue->running++;
    }
    pthread_mutex_unlock(&queue->lock);
    return job;
}

bool queue_await(Queue *queue, double seconds) {
    pthread_mutex_lock(&queue->lock);
    if (!queue->first)
        condition_wait(&queue->changed, &queue->lock, seconds);
    bool any = queue->first;
    pthread_mutex_unlock(&queue->lock);
    return any;
}

bool queue_deliver(Queue *queue, Job *job, const ReplyPiece *piece) {
    const char *name = piece->name ? piece->name : "";
    PieceHeader header = {.kind = piece->kind, .name_bytes = strlen(name) + 1, .length = piece->length};
    pthread_mutex_lock(&queue->lock);
    bool room =
        blob_reserve(&job->pieces, job->pieces.length + sizeof header + header.name_bytes + header.length);
    blob_add(&job->pieces, &header, sizeof header);
    blob_add(&job->pieces, name, header.name_bytes);
    blob_add(&job->pieces, piece->data, piece->length);
    pthread_cond_signal(&job->changed);
    pthread_mutex_unlock(&queue->lock);
    return room;
}

void queue_finish(Queue *queue, Job *job) {
    pthread_mutex_lock(&queue->lock);
    queue->running--;
    mark_done(queue, job);
    pthread_mutex_unlock(&queue->lock);
}

void queue_fail_waiting(Queue *queue, const Problem *problem, bool closing) {
    pthread_mutex_lock(&queue->lock);
    if (closing)
        queue->closed = true;
    while (queue->first) {
        Job *job = unlink_job(queue, &queue->first);
        job->problem = *problem;
        mark_done(queue, job);
    }
    pthread_mutex_unlock(&queue->lock);
}
