// Attention over a paged cache, a page at a time with a running softmax.
//
// The keys are taken in spans, whose results are merged in order. With few queries the spans go to different threads,
// and with many one thread takes them all, to the same result.
#include <math.h>
#include <stdlib.h>

#include "float_products.h"
#include "kv_cache.h"

enum {
    SPAN = 8 * PAGE,
    QUERIES = 48,  // that share each page while it is in the first-level cache
    ROWS = FLOAT_ROWS,
    FEW_TASKS = 8,  // for each thread
    MOST_PARTIAL_BYTES = 16 << 20,
};
static const float LOWEST = -1e30f;

// The queries of some positions of a row that share one key head, against some spans of its keys.
typedef struct {
    const Row *row;
    int token, position, length, head, first_span, end_span;
} Task;

typedef struct {
    const Attending *work;
    Task *tasks;
    float *partials;  // each task's state, if it has only one span
    int group, width, state_size;
} Plan;

// A query's state is `width` sums of values, a vector whose lanes add up to their weight, and the greatest score.
INLINE int stride_of(int width) { return width + 2 * LANES; }
INLINE int oldest(const Attention *spec, int position) {
    return spec->window ? MAX(position + 1 - spec->window, 0) : 0;
}

// Where the positions end that a query at `position` sees.
INLINE int horizon(const Attention *spec, const Row *row, int position) {
    return spec->is_bidirectional ? row->start + row->length : position + 1;
}

// Fewer rows take more vectors at once, or each sum would wait for its last addition.
INLINE void strips(const int rows, const int item, int depth, const float *a, const char *b, int a_stride,
                   int columns, float *c, int c_stride, ptrdiff_t ahead) {
    const int fit = REGISTERS * 3 / 4 / rows, vectors = MIN(PAGE / LANES, fit >= 8 ? 8 : fit >= 4 ? 4 : 2);
    for (int column = 0; column < columns; column += vectors * LANES)
        add_matmul(rows, vectors, item, depth, a, a_stride, b + item * column, columns, c + column, c_stride, ahead);
}

static void matmul(int rows, int item, int depth, const float *a, const char *b, int a_stride, int columns, float *c,
                   int c_stride, ptrdiff_t ahead) {
#define OF(n, size) \
    if (rows == n && item == size) strips(n, size, depth, a, b, a_stride, columns, c, c_stride, ahead);
#define CASE(n) OF(n, 1) OF(n, 2) OF(n, 4)
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#undef CASE
#undef OF
}

INLINE void apply_scales(int rows, float (*scores)[PAGE], const uint16_t *scales) {
    for (int r = 0; r < rows; r++)
        UNROLLED for (int i = 0; i < PAGE; i += LANES)
            store(scores[r] + i, load(scores[r] + i) * load_halves(scales + i));
}

// Multiplies queries by a page of keys. In int8, a latent and the rest of its key each have a scale.
INLINE void score(const Attention *spec, int rows, const float *queries, const char *keys, ptrdiff_t ahead,
                  float (*scores)[PAGE]) {
    const int dim = spec->head_dim, first = spec->item == 1 ? key_dim(spec) : dim;
    const uint16_t *scales = (const uint16_t *)(keys + numbers_size(spec));
    memset(scores, 0, rows * sizeof *scores);
    matmul(rows, spec->item, first, queries, keys, dim, PAGE, *scores, PAGE, ahead);
    if (spec->item == 1) apply_scales(rows, scores, scales);
    if (first == dim) return;
    _Alignas(64) float rest[ROWS][PAGE] = {0};
    matmul(rows, 1, dim - first, queries + first, keys + first * PAGE, dim, PAGE, *rest, PAGE, ahead);
    apply_scales(rows, rest, scales + PAGE);
    for (int r = 0; r < rows; r++)
        for (int i = 0; i < PAGE; i++) scores[r][i] += rest[r][i];
}

// Turns one page's scores into weights, given that the query sees those from `first` up to `end`.
INLINE void weigh(float *scores, int first, int end, float *state, int width) {
    for (int i = 0; i < MIN(first, PAGE); i++) scores[i] = -INFINITY;
    for (int i = MAX(end, 0); i < PAGE; i++) scores[i] = -INFINITY;
    floats before = load(state + width + LANES), top = before, total = load(state + width);
    UNROLLED for (int i = 0; i < PAGE; i += LANES) top = greater(top, load(scores + i));
    top = splat(max_of(top));
    if (top[0] != before[0]) {
        floats shrink = exponential(before - top);
        for (int i = 0; i < width; i += LANES) store(state + i, load(state + i) * shrink);
        total *= shrink;
        store(state + width + LANES, top);
    }
    UNROLLED for (int i = 0; i < PAGE; i += LANES) {
        floats weights = exponential(load(scores + i) - top);
        store(scores + i, weights);
        total += weights;
    }
    store(state + width, total);
}

static void clear(float *states, int count, int width) {
    memset(states, 0, count * stride_of(width) * sizeof *states);
    for (int q = 0; q < count; q++) store(states + q * stride_of(width) + width + LANES, splat(LOWEST));
}

static void over_span(const Plan *plan, const Task *task, int span, const float *queries, float *states) {
    const Attention *spec = plan->work->spec;
    const int count = task->length * plan->group, dim = spec->head_dim, width = plan->width, stride = stride_of(width);
    _Alignas(64) char latents[spec->is_latent ? PAGE * width * spec->item : 1];
    const int end = MIN((span + 1) * SPAN, horizon(spec, task->row, task->position + task->length - 1));
    clear(states, count, width);
    for (int page = MAX(span * SPAN, oldest(spec, task->position)) / PAGE; page * PAGE < end; page++) {
        const char *keys = keys_of(plan->work, task->row, page, task->head),
                   *values = keys + PAGE * dim * spec->item;
        const char *next = (page + 1) * PAGE < end ? keys_of(plan->work, task->row, page + 1, task->head) : values;
        const ptrdiff_t after_keys = (spec->is_latent && next != values ? next : values) - keys;
        const ptrdiff_t after_values = spec->is_latent ? 0 : next - values;
        const uint16_t *scales = (const uint16_t *)(keys + numbers_size(spec));
        UNROLLED for (int i = 0; i < 2 * PAGE; i += 32)
            if (spec->item == 1) __builtin_prefetch(scales + i);
        if (spec->is_latent) values = latents_as_values(spec, keys, latents);
        for (int q = 0; q < count; q += ROWS) {
            const int rows = MIN(ROWS, count - q), depth = MIN(PAGE, end - page * PAGE);
            _Alignas(64) float scores[ROWS][PAGE];
            score(spec, rows, queries + q * dim, keys, after_keys, scores);
            for (int r = 0; r < rows; r++) {
                const int position = task->position + (q + r) / plan->group;
                weigh(scores[r], oldest(spec, position) - page * PAGE, horizon(spec, task->row, position) - page * PAGE,
                      states + (q + r) * stride, width);
            }
            if (spec->item == 1) apply_scales(rows, scores, scales + PAGE);
            matmul(rows, spec->item, depth, *scores, values, PAGE, width, states + q * stride, stride, after_values);
        }
    }
}

static void merge(float *totals, const float *parts, int count, int width) {
    for (int q = 0; q < count; q++, totals += stride_of(width), parts += stride_of(width)) {
        floats mine = load(totals + width + LANES), theirs = load(parts + width + LANES), top = greater(mine, theirs);
        floats keep = exponential(mine - top), take = exponential(theirs - top);
        for (int i = 0; i < width + LANES; i += LANES)
            store(totals + i, fused(load(parts + i), take, load(totals + i) * keep));
        store(totals + width + LANES, top);
    }
}

static void deliver(const Plan *plan, const Task *task, const float *states) {
    const Attention *spec = plan->work->spec;
    for (int q = 0; q < task->length * plan->group; q++, states += stride_of(plan->width)) {
        const size_t token = task->token + q / plan->group, head = task->head * plan->group + q % plan->group;
        const float sink = spec->sinks ? expf(spec->sinks[head] - states[plan->width + LANES]) : 0;
        const float factor = 1 / (sum_of(load(states + plan->width)) + sink);
        float *result = plan->work->result + (token * spec->heads + head) * spec->value_dim;
        for (int i = 0; i < spec->value_dim; i++) result[i] = states[i] * factor;
    }
}

INLINE float scale_at(const Attention *spec, int position) {
    if (!spec->scaling_period) return spec->scale;
    return spec->scale * (1 + spec->scaling_beta * log1pf(position / spec->scaling_period));
}

static void run_tasks(const void *context, int first, int end) {
    const Plan *plan = context;
    const Attention *spec = plan->work->spec;
    const int size = plan->group * spec->head_dim;
    _Alignas(64) float queries[MAX(QUERIES, plan->group) * spec->head_dim], parts[plan->state_size],
        totals[plan->state_size];
    for (const Task *task = plan->tasks + first; task < plan->tasks + end; task++) {
        for (int i = 0; i < task->length; i++) {
            const float *given = plan->work->qkv + (task->token + i) * qkv_size(spec) + task->head * size;
            const float scale = scale_at(spec, task->position + i);
            for (int j = 0; j < size; j++) queries[i * size + j] = given[j] * scale;
        }
        if (plan->partials) {
            over_span(plan, task, task->first_span, queries, plan->partials + (task - plan->tasks) * plan->state_size);
            continue;
        }
        clear(totals, task->length * plan->group, plan->width);
        for (int span = task->first_span; span < task->end_span; span++) {
            over_span(plan, task, span, queries, parts);
            merge(totals, parts, task->length * plan->group, plan->width);
        }
        deliver(plan, task, totals);
    }
}

// Returns how many there are, and writes them unless `tasks` is null.
static int list_tasks(const Attending *work, int most_positions, bool by_span, Task *tasks) {
    int count = 0, token = 0;
    for (const Row *row = work->rows; row < work->rows + work->row_count; token += row++->length) {
        for (int head = 0; head < work->spec->kv_heads; head++) {
            for (int done = 0; done < row->length; done += most_positions) {
                const int position = row->start + done, length = MIN(most_positions, row->length - done);
                const int first = oldest(work->spec, position) / SPAN;
                const int end = CEIL_DIV(horizon(work->spec, row, position + length - 1), SPAN);
                for (int span = first; span < (by_span ? end : first + 1); span++, count++)
                    if (tasks) tasks[count] = (Task){row, token + done, position, length, head, span, end};
            }
        }
    }
    return count;
}

// The task with a query's first span merges them all.
static void merge_spans(const void *context, int first, int end) {
    const Plan *plan = context;
    _Alignas(64) float totals[plan->state_size];
    for (size_t i = first; i < (size_t)end; i++) {
        const Task *task = plan->tasks + i;
        if (i > 0 && task[-1].first_span + 1 < task[-1].end_span) continue;
        const int queries = task->length * plan->group;
        clear(totals, queries, plan->width);
        for (int span = 0; span < task->end_span - task->first_span; span++)
            merge(totals, plan->partials + (i + span) * plan->state_size, queries, plan->width);
        deliver(plan, task, totals);
    }
}

bool attend(Pool *pool, const Attending *work) {
    Plan plan = {work, .group = work->spec->heads / work->spec->kv_heads, .width = padded(work->spec->value_dim)};
    const int positions = MIN(MAX(QUERIES / plan.group, 1), work->count - work->row_count + 1);
    plan.state_size = positions * plan.group * stride_of(plan.width);
    const int whole = list_tasks(work, positions, false, NULL);
    int count = whole < FEW_TASKS * pool_size(pool) ? list_tasks(work, positions, true, NULL) : whole;
    if ((size_t)count * plan.state_size * sizeof(float) > MOST_PARTIAL_BYTES) count = whole;
    const size_t partial_bytes = count > whole ? (size_t)count * plan.state_size * sizeof(float) : 0;
    void *memory;
    if (posix_memalign(&memory, 64, partial_bytes + count * sizeof(Task))) return false;
    plan.partials = partial_bytes ? memory : NULL, plan.tasks = (Task *)((char *)memory + partial_bytes);
    list_tasks(work, positions, count > whole, plan.tasks);
    in_parallel(pool, work->count * work->spec->kv_heads, 4, rotate_and_cache, work);
    in_parallel(pool, count, 1, run_tasks, &plan);
    if (plan.partials) in_parallel(pool, count, 16, merge_spans, &plan);
    free(memory);
    return true;
}
