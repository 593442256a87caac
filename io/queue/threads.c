/* The read queue's back end for systems without io_uring: a pool of threads that each call pread. */
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "io/queue/backend.h"

typedef struct {
    ReadBackend backend;
    pthread_mutex_t lock;
    pthread_cond_t work_added, work_ended;
    ReadPiece *todo,
        **todo_end;             /* the pieces that no thread has taken yet, and the link at that list's end */
    _Atomic(ReadPiece *) ended; /* changed under the lock; atomic so that a poll can peek without it */
    bool stopping;
    uint32_t thread_count;
    pthread_t threads[READER_THREADS];
} ThreadBackend;

static void *reader_main(void *argument) {
    ThreadBackend *pool = argument;
    pthread_mutex_lock(&pool->lock);
    while (!pool->stopping) {
        ReadPiece *piece = pool->todo;
        if (!piece) {
            pthread_cond_wait(&pool->work_added, &pool->lock);
            continue;
        }
        pool->todo = piece->next;
        if (!pool->todo)
            pool->todo_end = &pool->todo;
        pthread_mutex_unlock(&pool->lock);
        ssize_t count = pread(piece->fd, piece->buffer, piece->length, (off_t)piece->offset);
        piece->result = count < 0 ? -errno : (int)count;
        pthread_mutex_lock(&pool->lock);
        piece->next = pool->ended;
        pool->ended = piece;
        pthread_cond_signal(&pool->work_ended);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

static void threads_start(ReadBackend *backend, ReadPiece *piece) {
    ThreadBackend *pool = (ThreadBackend *)backend;
    pthread_mutex_lock(&pool->lock);
    piece->next = NULL;
    *pool->todo_end = piece;
    pool->todo_end = &piece->next;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_signal(&pool->work_added);
}

static ReadPiece *threads_reap(ReadBackend *backend, bool wait) {
    ThreadBackend *pool = (ThreadBackend *)backend;
    if (!wait && !atomic_load_explicit(&pool->ended, memory_order_relaxed))
        return NULL;
    pthread_mutex_lock(&pool->lock);
    while (!pool->ended)
        pthread_cond_wait(&pool->work_ended, &pool->lock);
    ReadPiece *piece = pool->ended;
    pool->ended = piece->next;
    pthread_mutex_unlock(&pool->lock);
    return piece;
}

static void threads_destroy(ReadBackend *backend) {
    ThreadBackend *pool = (ThreadBackend *)backend;
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    pthread_cond_broadcast(&pool->work_added);
    pthread_mutex_unlock(&pool->lock);
    for (uint32_t i = 0; i < pool->thread_count; i++)
        pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->work_added);
    pthread_cond_destroy(&pool->work_ended);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

Status thread_backend_create(uint32_t depth, ReadBackend **backend) {
    ThreadBackend *pool = calloc(1, sizeof *pool);
    if (!pool)
        return FAIL_NO_MEMORY();
    pool->backend = (ReadBackend){
        .name = "threads", .start = threads_start, .reap = threads_reap, .destroy = threads_destroy};
    pool->todo_end = &pool->todo;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->work_added, NULL);
    pthread_cond_init(&pool->work_ended, NULL);

    /* The stacks are kept smaller than a huge page, so that the kernel cannot back each with a whole one. */
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, READER_STACK_BYTES);
    int failure = 0;
    while (pool->thread_count < min_u64(depth, READER_THREADS)) {
        failure = pthread_create(&pool->threads[pool->thread_count], &attributes, reader_main, pool);
        if (failure)
            break;
        pool->thread_count++;
    }
    pthread_attr_destroy(&attributes);
    if (pool->thread_count == 0) {
        threads_destroy(&pool->backend);
        return FAIL_SYSTEM(failure, "cannot start a reader thread");
    }
    *backend = &pool->backend;
    return STATUS_OK;
}
