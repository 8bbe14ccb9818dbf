// Matmuls. The quantised ones round their inputs to 8 bits, and read each weight once for up to 8 positions.
#include "activations.h"

enum {
    ROWS = LANES == 16 ? 8 : 4,  // positions at once, as far as there are registers
    FLOAT_ROWS = 6,
    FEWEST_WIDE = 16,  // positions, from which widening the weights pays
    AHEAD = 512,  // bytes between a weight's prefetch and its use, in each plane
    ROOM_MULTIPLE = 256,  // inputs: as WideBlocks, so many take no less room than in any other form
};

INLINE bool is_wide(const Matmul *p) { return LANES == 8 && p->matrix->bits != 32 && p->count >= FEWEST_WIDE; }

// Where a position's first Block is. Those of one bundle lie as [group][position], and the last bundle may be short.
INLINE int bundle_size(const Matmul *p, int row) { return MIN(BUNDLE, p->count - row / BUNDLE * BUNDLE); }
INLINE Block *first_block(const Matmul *p, int row) {
    return p->blocks + (size_t)(row / BUNDLE) * BUNDLE * CEIL_DIV(p->matrix->columns, GROUP) + row % BUNDLE;
}

static void quantise(const void *context, int first, int end) {
    const Matmul *p = context;
    const int columns = p->matrix->columns, groups = CEIL_DIV(columns, GROUP);
    for (int row = first; row < end; row++) {
        for (int group = 0; group < groups; group++) {
            const float *x = input_of(p, row) + group * GROUP;
            float padded[GROUP];
            if (columns - group * GROUP < GROUP) {
                memset(padded, 0, sizeof padded);
                x = memcpy(padded, x, columns % GROUP * sizeof *x);
            }
            Block narrow, *block = is_wide(p) ? &narrow : first_block(p, row) + group * bundle_size(p, row);
            block->scale = round_to_bytes(x, GROUP, block->codes), block->start = 0;
            for (int i = 0; i < GROUP; i++) block->start -= WEIGHT_OFFSET * block->codes[i];
            if (is_wide(p)) widen_block(block, (WideBlock *)p->blocks + (size_t)group * p->count + row);
        }
    }
}

// Computes LANES outputs of each panel, from `lane` on.
INLINE void quantised_strip(const int rows, const int bits, const Matrix *matrix, int tile, int lane, const Block *x,
                            int bundle, float (*out)[TILE]) {
    const int groups = CEIL_DIV(matrix->columns, GROUP);
    const size_t plane_bytes = matrix->plane_bytes;
    const uint8_t *round = codes_of(matrix, (size_t)tile * groups, 0);
    const uint16_t *scales = scales_of(matrix, (size_t)tile * groups);
    const bytes levels = table_of(LEVELS) ^ OP(set1_epi8)(-128), nibble = OP(set1_epi8)(15);
    floats sums[BUNDLE][2];  // of a fixed size, or it would not be kept in registers
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
    for (int group = 0; group < groups; group++, x += bundle, scales += TILE) {
        ints whole[BUNDLE][2];
        UNROLLED for (int r = 0; r < rows; r++) whole[r][0] = whole[r][1] = (ints)OP(set1_epi32)(x[r].start);
        const uint8_t *codes = round;
        UNROLLED for (int step = 0; step < STEPS; step++) {
            UNROLLED for (int line = 0; line < step_bytes(bits); line += 64) __builtin_prefetch(codes + AHEAD + line);
            bytes first = load_bytes(codes + 4 * lane), second;
            if (bits == 8) {
                second = load_bytes(codes + 4 * (PANEL + lane));
            } else {
                second = OP(shuffle_epi8)(levels, OP(srli_epi16)(first, 4) & nibble);
                first = OP(shuffle_epi8)(levels, first & nibble);
            }
            UNROLLED for (int r = 0; r < rows; r++) {
                int32_t four;
                memcpy(&four, x[r].codes + 4 * step, 4);
                whole[r][0] = dot(whole[r][0], first, OP(set1_epi32)(four));
                whole[r][1] = dot(whole[r][1], second, OP(set1_epi32)(four));
            }
            codes = (step + 1) % PLANES ? codes + plane_bytes : (round += step_bytes(bits));
            __asm__("" : "+r"(codes));  // one moving pointer, where the compiler would keep one for each step
        }
        __builtin_prefetch(scales + AHEAD / 2);
        UNROLLED for (int panel = 0; panel < 2; panel++) {
            floats scale = load_halves(scales + panel * PANEL + lane);
            UNROLLED for (int r = 0; r < rows; r++)
                sums[r][panel] = fused(as_floats(whole[r][panel]), scale * x[r].scale, sums[r][panel]);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) store(out[r] + lane, sums[r][0]), store(out[r] + PANEL + lane, sums[r][1]);
}

// The compiler makes a kernel for each count, with its sums in registers.
static void quantised_rows(const Matmul *p, int tile, int row, int rows, float (*out)[TILE]) {
    const Block *x = first_block(p, row);
    const int bundle = bundle_size(p, row);
    for (int lane = 0; lane < PANEL; lane += LANES) {
#define CASE(n)                                                                                 \
    if (n <= ROWS && rows == n) {                                                               \
        if (p->matrix->bits == 8) quantised_strip(n, 8, p->matrix, tile, lane, x, bundle, out); \
        else quantised_strip(n, 4, p->matrix, tile, lane, x, bundle, out);                      \
    }
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8)
#undef CASE
    }
}

static void float_rows(const Matmul *p, int tile, int row, int rows, float (*out)[TILE]) {
    const int depth = p->matrix->columns, stride = p->sources ? depth : p->x_stride;
    float gathered[p->sources ? rows * depth : 1];
    for (int r = 0; p->sources && r < rows; r++) memcpy(gathered + r * depth, input_of(p, row + r), 4 * depth);
    const float *x = p->sources ? gathered : input_of(p, row);
    memset(out, 0, rows * sizeof *out);
    for (int lane = 0; lane < TILE; lane += 2 * LANES) {
        const char *weights = (const char *)p->matrix->data + 4 * ((size_t)tile * depth * TILE + lane);
#define CASE(n) \
    if (rows == n) add_matmul(n, 2, false, depth, x, stride, weights, TILE, *out + lane, TILE, PLANES * AHEAD);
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
    const bool is_float = p->matrix->bits == 32;
    const int most = p->matrix->block_rows || is_wide(p) ? MOST_ROWS : is_float ? FLOAT_ROWS : ROWS;
    TileRows *kernel = p->matrix->block_rows ?: is_wide(p) ? wide_rows : is_float ? float_rows : quantised_rows;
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
    at->work = !matrix ? NULL : matrix->round_runs ?: matrix->bits == 32 ? NULL : quantise;
    at->size = at->work && at->work != at->rounded_by ? at->part.count : 0;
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
    WideBlock *room = (WideBlock *)list->blocks;
    for (int i = 0; i < count; i++) {
        all[i] = (Progress){list[i]};
        Matmul *p = &all[i].part;
        p->x_stride = p->x_stride ?: p->matrix->columns, p->y_stride = p->y_stride ?: p->width;
        p->blocks = (Block *)room;
        room += (size_t)p->count * CEIL_DIV(p->matrix->columns, ROOM_MULTIPLE) * (ROOM_MULTIPLE / GROUP);
    }
    for (int left = count; left;) {
        int rows = 0, tile_count = 0;
        for (int i = 0; i < count; i++) rows += plan_rounding(all + i);
        in_parallel(pool, rows, BUNDLE, run_shares, all);
        for (int i = 0; i < count; i++) tile_count += plan_tiles(all + i);
        in_parallel(pool, tile_count, 1, run_shares, all);
        left = 0;
        for (int i = 0; i < count; i++) left += next_part(&all[i].part, list + i);
    }
}
