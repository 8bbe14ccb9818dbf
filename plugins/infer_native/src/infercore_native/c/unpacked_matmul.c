// Quantised matmuls of more positions than there are registers for. Each group of weights is decoded once for them all.
#include "quantised.h"

enum { ROWS = REGISTERS == 32 ? 8 : 6, VECTORS = TILE / LANES, AHEAD = 512 };

typedef struct {
    bytes weights[STEPS][VECTORS];
    floats scales[VECTORS];
} Unpacked;

INLINE void unpack(const int bits, const Matrix *matrix, size_t group, bytes levels, Unpacked *to) {
    const Matrix own = *matrix;  // which the stores cannot change
    UNROLLED for (int step = 0; step < STEPS; step++) {
        const uint8_t *codes = codes_of(bits, &own, group, step);
        if (step % unit_steps(bits) == 0) prefetch_unit(bits, codes + AHEAD, false);
        UNROLLED for (int v = 0; v < VECTORS; v++)
            to->weights[step][v] = weights_of(bits, codes, step, v * LANES, levels);
    }
    __builtin_prefetch(scales_of(matrix, group + 4), 0, 2);
    UNROLLED for (int v = 0; v < VECTORS; v++) to->scales[v] = load_halves(scales_of(matrix, group) + v * LANES);
}

// Adds one group to two vectors of outputs, from `first` on.
INLINE void add_strip(const int rows, const Unpacked *w, int first, const Block *x, float (*out)[TILE]) {
    bytes whole[ROWS][MOST_VECTORS], weights[STRIDE][MOST_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) whole[r][0] = whole[r][1] = four_bytes(&x[r].start);
    rearrange(rows, 2, whole);
    UNROLLED for (int step = 0; step < STEPS; step += STRIDE) {
        UNROLLED for (int s = 0; s < STRIDE; s++)
            UNROLLED for (int v = 0; v < 2; v++) weights[s][v] = w->weights[step + s][first + v];
        add_steps(rows, 2, true, weights, x->codes + 4 * step, sizeof *x, whole);
    }
    rearrange(rows, 2, whole);
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int v = 0; v < 2; v++) {
            float *sum = out[r] + (first + v) * LANES;
            store(sum, add_group(load(sum), HAS_NARROW_SUMS, whole[r][v], w->scales[first + v], x[r].scale));
        }
    }
}

// Each count has a function of its own. Inlined, loads would be moved ahead of them all until no register was left.
#define COUNTS(each) each(1) each(2) each(3) each(4) each(5) each(6) each(7) each(8)
#define DEFINE(n)                                                                                                     \
    static __attribute__((noinline)) void add_##n(const Unpacked *w, int first, const Block *x, float (*out)[TILE]) { \
        if (n <= ROWS) add_strip(n, w, first, x, out);                                                                \
    }
COUNTS(DEFINE)

void unpacked_rows(const Matmul *p, int tile, int row, int rows, float (*out)[TILE]) {
    const size_t groups = CEIL_DIV(p->matrix->columns, GROUP);
    const bytes levels = levels_of(p->matrix);
    Unpacked unpacked;
    memset(out, 0, rows * sizeof *out);
    for (size_t group = 0; group < groups; group++) {
        const Block *x = (const Block *)p->blocks + group * p->count + row;
        if (p->matrix->bits == 8) unpack(8, p->matrix, tile * groups + group, levels, &unpacked);
        else if (p->matrix->bits == 6) unpack(6, p->matrix, tile * groups + group, levels, &unpacked);
        else unpack(4, p->matrix, tile * groups + group, levels, &unpacked);
        for (int done = 0, taken; done < rows; done += taken) {
            taken = rows - done == ROWS + 2 ? ROWS / 2 + 1 : MIN(ROWS, rows - done);  // two alone would be slow
            UNROLLED for (size_t at = 0; at < ROWS * sizeof *x; at += 64)
                __builtin_prefetch((const char *)(x + done + 2 * ROWS) + at);
#define CALL(n) \
    if (n <= ROWS && taken == n) add_##n(&unpacked, first, x + done, out + done);
            ROLLED for (int first = 0; first < VECTORS; first += 2) { COUNTS(CALL) }
        }
    }
}
