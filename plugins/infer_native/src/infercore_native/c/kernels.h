// What the kernels share. The structures that Python fills in are declared again in structures.py and layers/.
//
// Every result is summed in one order, whatever the batch and the threads. So neither changes a single bit of it.
#pragma once
#include "vectors.h"

#define EXPORT __attribute__((visibility("default")))

enum {
    TILE = 32,   // a matrix's outputs are stored and computed this many at a time, in two panels
    PANEL = 16,
    GROUP = 64,  // inputs that share a scale
    STEPS = GROUP / 4,
    PLANES = 8,
    BUNDLE = 8,  // positions whose quantised inputs lie together
    MOST_ROWS = 192,  // positions that go through a tile together
    STRETCH = 256,    // inputs that a thread rounds at once
    PAGE = 64,   // positions in a page of the cache
};

// pool.c

typedef struct Pool Pool;
typedef void Work(const void *context, int first, int end);

// Calls `work` for every index below `count`, in runs of at least `grain`, and returns when all are done.
void in_parallel(Pool *pool, int count, int grain, Work *work, const void *context);

int pool_size(const Pool *pool);

// matmul.c

typedef struct Matmul Matmul;

// Computes one tile's outputs, for `rows` positions from `row` on.
typedef void TileRows(const Matmul *matmul, int tile, int row, int rows, float (*out)[TILE]);

// Floats are [tile][columns][TILE]. quantised.h describes fewer bits, and `version` is that of their layout.
//
// A checkpoint's block formats are laid out as blocks/layout.h says, and bring their own two kernels. Since its
// parts may differ in format, such a matrix is a list of them, each with its number of `outputs`. A gated one has
// two: the gate, and what that gates.
typedef struct Matrix {
    uint8_t *data;
    const float *bias;  // padded to whole tiles, as `rows` is
    int64_t plane_bytes;
    int32_t rows, columns, bits, outputs, version;
    int32_t is_spread;  // each group of its weights and of its inputs goes through a Hadamard transform
    Work *round_runs;  // an index is one STRETCH of one position
    TileRows *block_rows;
    const struct Matrix *next;
} Matrix;

// SWIGLU_OAI changes what it gates too, by SWIGLU_OAI_UP. CAPPED is `cap * tanh(x / cap)`.
typedef enum { PLAIN, SILU, GELU, GELU_TANH, RELU, SWIGLU_OAI, SWIGLU_OAI_UP, SIGMOID, CAPPED } Activation;

// y [count, width] = activation(x [count, columns] times the matrix). If it is gated, each tile's first panel is the
// gate of its second. `blocks` is room for x once it is quantised.
struct Matmul {
    const Matrix *matrix;
    const float *x;
    float *y;
    int count, width;
    void *blocks;
    Activation activation;
    bool is_gated;
    bool scales_y;           // the result multiplies what y already has
    int x_stride, y_stride;  // 0 if the rows lie end to end
    int first_tile;          // of a matrix that has the rows of several heads
    float cap;
    const int32_t *sources;  // the row of x for each position, if they are not the first `count`
};

INLINE const float *input_of(const Matmul *p, int row) {
    return p->x + (size_t)(p->sources ? p->sources[row] : row) * p->x_stride;
}

// The threads share several matmuls as one job. The first one's `blocks` is room for all their inputs.
void multiply(Pool *pool, int count, const Matmul *list);

// quantised_matmul.c

Work round_groups;
TileRows group_rows;

// attention.c

// One sequence's new positions, and its cache. Each layer has an offset of its own in a page or in a state.
typedef struct {
    char *const *pages[2];     // of the layers that keep every position, and of those that keep a window
    const char *state_before;  // null if it is empty
    char *state_after;         // the same memory, unless a snapshot has that
    int32_t start, length;
} Row;

// Dimension i turns with dimension i + half. Only the first `pairs` of those turn at all.
typedef struct {
    const float *cosines, *sines;  // [position][pairs]
    int32_t pairs, half;
} Rope;

// A page has, for each of the layer's KV heads, the keys as [head_dim][PAGE] and the values as [PAGE][padded head_dim].
// If it `is_latent` it has only the keys, whose last `value_dim` numbers are the values. In int8, a head ends with
// float16 scales, [PAGE] for the keys and [PAGE] for the values.
typedef struct {
    const Rope *rope;
    const float *sinks;
    int64_t cache_offset;
    int32_t page_table, heads, kv_heads, head_dim, value_dim, window, is_latent;
    int32_t item;            // the bytes of one number in the cache
    int32_t is_shared;       // an earlier layer writes the cache
    int32_t is_bidirectional;
    int32_t scaling_period;  // 0 unless queries grow with their position
    float scale, scaling_beta;
} Attention;

// How many heads of keys and of values a position brings, after its queries.
INLINE int new_keys(const Attention *spec) { return spec->is_shared ? 0 : spec->kv_heads; }
INLINE int new_values(const Attention *spec) { return spec->is_latent ? 0 : new_keys(spec); }
INLINE size_t qkv_size(const Attention *spec) {
    return (size_t)(spec->heads + new_keys(spec) + new_values(spec)) * spec->head_dim;
}

typedef struct {
    const Attention *spec;
    const Row *rows;
    int row_count, count;
    float *qkv, *result;
} Attending;

// Applies RoPE, caches the keys and values, and attends. Returns false if the memory has run out.
bool attend(Pool *pool, const Attending *work);
