// Threads that take runs of a job until none is left. A job ends when its work does, and not when every thread has
// looked in, so a thread that has lost its core to another program holds nobody up unless it is within a run.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "kernels.h"

enum {
    SPINS_A_YIELD = 256,
    YIELDS_BEFORE_SLEEP = 32,  // a few hundred microseconds: longer than any gap within a pass
    STACK_BYTES = 8 << 20,
};

struct Pool {
    // The job's number in the high half, and the indexes left in the low. The rest is valid while any are unfinished.
    _Alignas(64) _Atomic uint64_t ticket;
    _Atomic int grain;
    int count;
    Work *work;
    const void *context;
    _Alignas(64) _Atomic int finished;
    _Alignas(64) _Atomic int sleepers;
    _Atomic bool is_closing;
    pthread_mutex_t lock;
    pthread_cond_t bell;
    int size, started;
    pthread_t threads[];
};

// Runs shrink as the job does, so that they are few and yet all threads end together.
static bool take_run(Pool *pool) {
    uint64_t ticket = atomic_load(&pool->ticket);
    for (int left; (left = (uint32_t)ticket);) {
        int grain = pool->grain, taken = MIN(left, MAX(grain, left / (2 * pool->size)));
        if (atomic_compare_exchange_weak(&pool->ticket, &ticket, ticket - taken)) {
            pool->work(pool->context, pool->count - left, pool->count - left + taken);
            atomic_fetch_add(&pool->finished, taken);
            return true;
        }
    }
    return false;
}

static void linger(int *spins) {
    _mm_pause();
    if (++*spins % SPINS_A_YIELD == 0) sched_yield();
}

static void *serve(void *argument) {
    Pool *pool = argument;
    for (int spins = 0; !pool->is_closing;) {
        if (take_run(pool)) {
            spins = 0;
        } else if (spins < SPINS_A_YIELD * YIELDS_BEFORE_SLEEP) {
            linger(&spins);
        } else {
            pthread_mutex_lock(&pool->lock);
            pool->sleepers++;
            if (!(uint32_t)pool->ticket && !pool->is_closing) pthread_cond_wait(&pool->bell, &pool->lock);
            pool->sleepers--;
            pthread_mutex_unlock(&pool->lock);
            spins = 0;
        }
    }
    return NULL;
}

static void ring(Pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->bell);
    pthread_mutex_unlock(&pool->lock);
}

void in_parallel(Pool *pool, int count, int grain, Work *work, const void *context) {
    if (count <= grain || !pool->started) {
        work(context, 0, count);
        return;
    }
    pool->work = work, pool->context = context, pool->count = count, pool->grain = grain;
    pool->finished = 0;
    pool->ticket += (1ull << 32) + count;
    if (pool->sleepers) ring(pool);
    while (take_run(pool)) {}
    for (int spins = 0; pool->finished < count; spins %= SPINS_A_YIELD) linger(&spins);
}

// The caller is one of the `size` threads. If the system gives fewer, those do the work.
EXPORT Pool *open_pool(int size) {
    Pool *pool;
    if (posix_memalign((void **)&pool, 64, sizeof *pool + size * sizeof(pthread_t))) return NULL;
    *pool = (Pool){.size = size, .lock = PTHREAD_MUTEX_INITIALIZER, .bell = PTHREAD_COND_INITIALIZER};
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    while (pool->started < size - 1 && !pthread_create(&pool->threads[pool->started], &attributes, serve, pool))
        pool->started++;
    pthread_attr_destroy(&attributes);
    return pool;
}

EXPORT void close_pool(Pool *pool) {
    pool->is_closing = true;
    ring(pool);
    for (int i = 0; i < pool->started; i++) pthread_join(pool->threads[i], NULL);
    free(pool);
}
