#include <stdatomic.h>
#include <stdbool.h>
#include <unistd.h>

#include "io/base/basics.h"
#include "kernels/cpu/pool.h"
#include "tests/unit/support.h"

enum { MAX_PIECES = 50, THREADS = 6 };

/* Not atomic, so that the thread sanitizer checks the pool's ordering. */
static unsigned visits[MAX_PIECES];

static void visit(const void *context, size_t piece, uint32_t thread) {
    visits[piece] += thread < *(const uint32_t *)context;
}

static void runs_each_piece_once(void **state) {
    (void)state;
    for (uint32_t threads = 1; threads <= THREADS; threads++) {
        Pool *pool;
        assert_ok(pool_create(threads, &pool));
        for (size_t round = 0; round < 2000; round++) {
            size_t pieces = round % MAX_PIECES;
            pool_run(pool, &(ParallelJob){visit, &threads, .pieces = pieces, .batch = round % 7});
            for (size_t i = 0; i < MAX_PIECES; i++) {
                assert_int_equal(visits[i], i < pieces);
                visits[i] = 0;
            }
        }
        pool_destroy(pool);
    }
}

static atomic_uint arrivals;

/* Ends only once every thread holds a piece. The workers then linger until the caller sleeps. */
static void meet(const void *context, size_t piece, uint32_t thread) {
    (void)context;
    atomic_fetch_add(&arrivals, 1);
    while (atomic_load(&arrivals) < THREADS)
        usleep(100);
    if (thread != 0)
        usleep(5000);
    visits[piece] = thread + 1;
}

static double process_seconds(void) {
    return (double)clock() / CLOCKS_PER_SEC;
}

static void sleeps_when_idle_and_wakes(void **state) {
    (void)state;
    Pool *pool;
    assert_ok(pool_create(THREADS, &pool));
    for (int round = 0; round < 2; round++) {
        atomic_store(&arrivals, 0);
        pool_run(pool, &(ParallelJob){meet, .pieces = THREADS});
        unsigned seen = 0;
        for (size_t i = 0; i < THREADS; i++) {
            seen |= 1u << visits[i];
            visits[i] = 0;
        }
        assert_int_equal(seen, (2u << THREADS) - 2);
        usleep(20000);
        double before = process_seconds();
        usleep(100000);
        assert_true(process_seconds() - before < 0.02);
    }
    pool_destroy(pool);
}

static void linger(const void *context, size_t piece, uint32_t thread) {
    (void)context, (void)piece, (void)thread;
    usleep(200);
}

static void count_poll(void *user) {
    ++*(unsigned *)user;
}

static void polls_between_long_pieces(void **state) {
    (void)state;
    Pool *pool;
    unsigned polls = 0;
    assert_ok(pool_create(1, &pool));
    pool_run(pool, &(ParallelJob){linger, NULL, 10, count_poll, .poll_user = &polls});
    assert_int_equal(polls, 10);
    pool_destroy(pool);
}

static void count_piece(const void *context, size_t piece, uint32_t thread) {
    linger(NULL, piece, thread);
    atomic_fetch_add((atomic_uint *)context, 1);
}

static void abandon(void *abandoned) {
    *(bool *)abandoned = true;
}

static void a_poll_can_abandon_the_rest_of_a_job(void **state) {
    (void)state;
    enum { PIECES = 100000 };
    for (uint32_t threads = 1; threads <= 3; threads++) {
        Pool *pool;
        atomic_uint done = 0;
        bool abandoned = false;
        assert_ok(pool_create(threads, &pool));
        pool_run(pool,
                 &(ParallelJob){count_piece, &done, PIECES, abandon, &abandoned, .abandoned = &abandoned});
        assert_true(done < PIECES / 2);
        pool_destroy(pool);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(runs_each_piece_once),
        cmocka_unit_test(a_poll_can_abandon_the_rest_of_a_job),
        cmocka_unit_test(sleeps_when_idle_and_wakes),
        cmocka_unit_test(polls_between_long_pieces),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
