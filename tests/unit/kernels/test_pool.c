#include <stdatomic.h>
#include <stdbool.h>
#include <unistd.h>

#include "io/base/basics.h"
#include "kernels/cpu/pool.h"
#include "kernels/cpu/spin_limit.h"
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

static void meet_all_pieces(const void *context, size_t piece, uint32_t thread) {
    atomic_fetch_add(&arrivals, 1);
    while (atomic_load(&arrivals) < *(const size_t *)context)
        usleep(100);
    visits[piece] = thread;
}

/* A job ends only once each piece has a thread, so a worker that is needed and not woken would hang it. */
static void a_small_job_goes_to_the_first_threads(void **state) {
    (void)state;
    enum { MANY_THREADS = 36 };
    static const size_t sizes[] = {2, 3, MANY_THREADS, 2, 32, 33, 5};
    Pool *pool;
    assert_ok(pool_create(MANY_THREADS, &pool));
    for (size_t round = 0; round < 2 * COUNT_OF(sizes); round++) {
        size_t pieces = sizes[round / 2];
        usleep(round % 2 ? 0 : 20000);
        atomic_store(&arrivals, 0);
        pool_run(pool, &(ParallelJob){meet_all_pieces, &pieces, .pieces = pieces});
        uint64_t seen = 0;
        for (size_t i = 0; i < pieces; i++)
            seen |= 1ull << visits[i];
        assert_int_equal(seen, (1ull << pieces) - 1);
    }
    pool_destroy(pool);
}

static void only_shared_jobs_count_as_forks(void **state) {
    (void)state;
    for (uint32_t threads = 1; threads <= 2; threads++) {
        Pool *pool;
        uint64_t before = pool_forks();
        assert_ok(pool_create(threads, &pool));
        for (size_t pieces = 0; pieces < 5; pieces++)
            pool_run(pool, &(ParallelJob){visit, &threads, .pieces = pieces});
        assert_int_equal(pool_forks() - before, threads == 1 ? 0 : 3);
        pool_destroy(pool);
    }
}

static double spin_after(SpinLimit *limit, double wait, int count) {
    for (int i = 0; i < count; i++)
        spin_limit_record_wait(limit, wait);
    return spin_limit_seconds(*limit);
}

static void workers_spin_through_short_disk_waits_and_not_long_ones(void **state) {
    (void)state;
    const double between_operations = 20e-6, fast_disk = 1.5e-3, slow_disk = 30e-3;
    SpinLimit limit = {0};
    assert_true(spin_after(&limit, between_operations, 100) < fast_disk);
    assert_true(spin_after(&limit, fast_disk, 100) > fast_disk);
    assert_true(spin_after(&limit, between_operations, 100) > fast_disk);
    assert_true(spin_after(&limit, slow_disk, 1) > fast_disk);
    assert_true(spin_after(&limit, slow_disk, 1) < fast_disk);
    assert_true(spin_after(&limit, slow_disk, 100) < fast_disk);
    assert_true(spin_after(&limit, fast_disk, 2) > fast_disk);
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
        cmocka_unit_test(a_small_job_goes_to_the_first_threads),
        cmocka_unit_test(only_shared_jobs_count_as_forks),
        cmocka_unit_test(workers_spin_through_short_disk_waits_and_not_long_ones),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
