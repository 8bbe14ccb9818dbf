// Threads that each take runs from a share of a job, and then from the others' shares. So they seldom write to one
// cache line, each reads on through memory, and slow cores do less. A job ends when its work does, and not when every
// thread has looked in, so a thread that has lost its core to another program holds nobody up unless it is at work.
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

typedef struct {
    _Alignas(128) _Atomic uint64_t range;  // the first index that is left in the high half, and their end in the low
    Pool *pool;
    pthread_t thread;
} Share;

struct Pool {
    // The job's. They are valid while any of its indexes are unfinished.
    Work *work;
    const void *context;
    _Atomic int grain, shared_among;
    _Alignas(128) _Atomic int finished;
    _Alignas(128) _Atomic int sleepers;
    _Atomic bool is_closing;
    pthread_mutex_t lock;
    pthread_cond_t bell;
    int size;
    Share shares[];
};

INLINE int left_in(uint64_t range) { return (uint32_t)range - (uint32_t)(range >> 32); }

// Its owner takes from the front, and others from the back. Runs shrink, so that all threads end together.
static void empty_share(Pool *pool, Share *share, bool is_own) {
    int done = 0;
    uint64_t range = atomic_load(&share->range);
    for (int left; (left = left_in(range));) {
        const int grain = pool->grain, taken = MIN(left, MAX(grain, left / 4));
        const uint64_t rest = is_own ? range + ((uint64_t)taken << 32) : range - taken;
        if (!atomic_compare_exchange_weak(&share->range, &range, rest)) continue;
        const int first = is_own ? range >> 32 : (uint32_t)range - taken;
        pool->work(pool->context, first, first + taken);
        done += taken, range = atomic_load(&share->range);
    }
    if (done) pool->finished += done;
}

static void take_part(Pool *pool, int own) {
    const int shares = pool->shared_among;
    empty_share(pool, pool->shares + own, true);
    for (int i = 1; i < shares; i++) empty_share(pool, pool->shares + (own + i) % shares, false);
}

static void linger(int *spins) {
    relax();
    if (++*spins % SPINS_A_YIELD == 0) sched_yield();
}

static void *serve(void *argument) {
    Share *own = argument;
    Pool *pool = own->pool;
    for (int spins = 0; !pool->is_closing;) {
        if (left_in(own->range)) {
            take_part(pool, own - pool->shares);
            spins = 0;
        } else if (spins < SPINS_A_YIELD * YIELDS_BEFORE_SLEEP) {
            linger(&spins);
        } else {
            pthread_mutex_lock(&pool->lock);
            pool->sleepers++;
            if (!left_in(own->range) && !pool->is_closing) pthread_cond_wait(&pool->bell, &pool->lock);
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
    const int64_t shares = MIN(pool->size, count / grain);
    if (shares < 2) {
        work(context, 0, count);
        return;
    }
    pool->work = work, pool->context = context;
    pool->grain = grain;
    pool->shared_among = shares;
    pool->finished = 0;
    for (int64_t i = 0; i < shares; i++) {
        const uint64_t range = (uint64_t)(count * i / shares) << 32 | count * (i + 1) / shares;
        atomic_store_explicit(&pool->shares[i].range, range, memory_order_release);
    }
    atomic_thread_fence(memory_order_seq_cst);  // a thread that goes to sleep sees its share, or is seen here
    if (pool->sleepers) ring(pool);
    take_part(pool, 0);
    for (int spins = 0; pool->finished < count; spins %= SPINS_A_YIELD) linger(&spins);
}

int pool_size(const Pool *pool) { return pool->size; }

// The caller is one of the `size` threads. If the system gives fewer, those do the work.
EXPORT Pool *open_pool(int size) {
    Pool *pool;
    if (posix_memalign((void **)&pool, _Alignof(Pool), sizeof *pool + size * sizeof(Share))) return NULL;
    *pool = (Pool){.size = 1, .lock = PTHREAD_MUTEX_INITIALIZER, .bell = PTHREAD_COND_INITIALIZER};
    for (int i = 0; i < size; i++) pool->shares[i] = (Share){.pool = pool};
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    for (Share *share = pool->shares + 1; pool->size < size; share++, pool->size++)
        if (pthread_create(&share->thread, &attributes, serve, share)) break;
    pthread_attr_destroy(&attributes);
    return pool;
}

EXPORT void close_pool(Pool *pool) {
    pool->is_closing = true;
    ring(pool);
    for (int i = 1; i < pool->size; i++) pthread_join(pool->shares[i].thread, NULL);
    free(pool);
}
