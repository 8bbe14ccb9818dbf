// Shares matmuls among the threads, and applies their biases and activations.
#include "activations.h"
#include "float_products.h"

enum {
    AHEAD = 4096,  // bytes between a float weight's prefetch and its use
    FEWEST_STRETCHES = 16,  // that are worth another thread's time
    STRETCH_BYTES = 544,    // the most that one takes once it is rounded, in any form
};

static void float_rows(const Matmul *p, int tile, int row, int rows, float (*out)[TILE]) {
    const int depth = p->matrix->columns, stride = p->sources ? depth : p->x_stride, vectors = LANES == 4 ? 4 : 2;
    float gathered[p->sources ? rows * depth : 1];
    for (int r = 0; p->sources && r < rows; r++) memcpy(gathered + r * depth, input_of(p, row + r), 4 * depth);
    const float *x = p->sources ? gathered : input_of(p, row);
    memset(out, 0, rows * sizeof *out);
    for (int lane = 0; lane < TILE; lane += vectors * LANES) {
        const char *weights = (const char *)p->matrix->data + 4 * ((size_t)tile * depth * TILE + lane);
#define CASE(n) \
    if (rows == n) add_matmul(n, vectors, 4, depth, x, stride, weights, TILE, *out + lane, TILE, AHEAD);
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#undef CASE
    }
}

INLINE int tile_width(const Matmul *p) { return p->is_gated ? PANEL : TILE; }

static void finish(const Matmul *p, int tile, int row, float *out) {
    const int size = tile_width(p), column = (tile - p->first_tile) * size;
    if (p->matrix->bias)
        for (int i = 0; i < TILE; i += LANES) store(out + i, load(out + i) + load(p->matrix->bias + tile * TILE + i));
    float *y = p->y + (size_t)row * p->y_stride + column, *to = column + size <= p->width ? y : out;
    for (int i = 0; i < size; i += LANES) {
        floats result = activated(load(out + i), p->activation, p->cap);
        if (p->scales_y) result *= load_some(y + i, p->width - column - i);
        if (p->is_gated) result *= activated(load(out + PANEL + i), of_what_it_gates(p->activation), 0);
        store(to + i, result);
    }
    if (to != y) memcpy(y, out, (p->width - column) * sizeof *y);
}

static void tiles(const void *context, int first, int end) {
    const Matmul *p = context;
    TileRows *kernel = p->matrix->block_rows ?: p->matrix->bits == 32 ? float_rows : group_rows;
    const int most = kernel == float_rows ? FLOAT_ROWS : MOST_ROWS;
    _Alignas(64) float out[MOST_ROWS][TILE];
    for (int tile = p->first_tile + first; tile < p->first_tile + end; tile++) {
        for (int row = 0; row < p->count; row += most) {
            const int rows = MIN(most, p->count - row);
            for (int r = 0; p->scales_y && r < rows; r++) {  // they have long left the core's own caches
                const float *y = p->y + (size_t)(row + r) * p->y_stride + (tile - p->first_tile) * TILE;
                __builtin_prefetch(y, 0, 2), __builtin_prefetch(y + PANEL, 0, 2);
            }
            kernel(p, tile, row, rows, out);
            for (int r = 0; r < rows; r++) finish(p, tile, row + r, out[r]);
        }
    }
}

// A matmul as it goes through the parts of its matrix. In the job at hand, `work` has `size` indexes to do for it.
typedef struct {
    Matmul part;
    Work *rounded_by, *work;
    int size;
} Progress;

static void run_shares(const void *context, int first, int end) {
    for (const Progress *at = context; end > 0; first -= at->size, end -= at->size, at++)
        if (MAX(first, 0) < at->size) at->work(&at->part, MAX(first, 0), MIN(end, at->size));
}

// Each of these two plans a job, and returns its size. Inputs are rounded again only if this part needs another form.
static int plan_rounding(Progress *at) {
    const Matrix *matrix = at->part.matrix;
    at->work = !matrix ? NULL : matrix->round_runs ?: matrix->bits == 32 ? NULL : round_groups;
    at->size = at->work && at->work != at->rounded_by ? at->part.count * CEIL_DIV(matrix->columns, STRETCH) : 0;
    if (at->work) at->rounded_by = at->work;
    return at->size;
}

static int plan_tiles(Progress *at) {
    Matmul *p = &at->part;
    if (p->matrix && p->matrix->outputs) p->width = p->matrix->outputs, p->is_gated = false;
    at->work = tiles;
    return at->size = p->matrix && p->count ? CEIL_DIV(p->width, tile_width(p)) : 0;
}

// Returns whether there is one.
static bool next_part(Matmul *p, const Matmul *whole) {
    if (!p->matrix || !(p->matrix = p->matrix->next)) return false;
    if (whole->is_gated) p->scales_y = true, p->activation = of_what_it_gates(whole->activation);
    else p->y += p->width;
    return true;
}

EXPORT void multiply(Pool *pool, int count, const Matmul *list) {
    Progress all[count];
    char *room = list->blocks;
    for (int i = 0; i < count; i++) {
        all[i] = (Progress){list[i]};
        Matmul *p = &all[i].part;
        p->x_stride = p->x_stride ?: p->matrix->columns, p->y_stride = p->y_stride ?: p->width;
        p->blocks = room;
        room += (size_t)p->count * CEIL_DIV(p->matrix->columns, STRETCH) * STRETCH_BYTES;
    }
    for (int left = count; left;) {
        int stretches = 0, tile_count = 0;
        for (int i = 0; i < count; i++) stretches += plan_rounding(all + i);
        in_parallel(pool, stretches, FEWEST_STRETCHES, run_shares, all);
        for (int i = 0; i < count; i++) tile_count += plan_tiles(all + i);
        in_parallel(pool, tile_count, 1, run_shares, all);
        left = 0;
        for (int i = 0; i < count; i++) left += next_part(&all[i].part, list + i);
    }
}
