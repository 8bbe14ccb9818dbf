// Matmuls in the engine's own 8, 6 and 4 bits. It rounds their inputs to 8 bits, and chooses among three kernels whose
// results are the same to the last bit. The one here decodes weights in registers, for a bundle of positions.
#include "hadamard.h"
#include "quantised.h"

enum {
    ROWS = REGISTERS == 32 ? 8 : 4,  // positions at once, as far as there are registers
    FEWEST_WIDE = 16,                // positions, from which widening the weights pays
    // Bytes between a weight's prefetch and its use, in each plane. A Zen 3 decodes a tenth slower at 1,024.
    AHEAD = LANES == 8 ? 384 : 1024,
};

static TileRows bundled_rows;

// With AVX-512, decoding a weight again for each bundle costs no more than loading it.
static TileRows *kernel_of(const Matmul *p) {
#if HAS_NARROW_SUMS
    if (!is_small(p->matrix)) return p->count < FEWEST_WIDE ? bundled_rows : wide_rows;
#endif
    return p->count <= BUNDLE || LANES == 16 ? bundled_rows : unpacked_rows;
}

// Where a position's first Block is. Those of one bundle lie as [group][position], and the last bundle may be short.
INLINE int bundle_size(const Matmul *p, int row) { return MIN(BUNDLE, p->count - row / BUNDLE * BUNDLE); }
INLINE Block *first_block(const Matmul *p, int row) {
    return (Block *)p->blocks + (size_t)(row / BUNDLE) * BUNDLE * CEIL_DIV(p->matrix->columns, GROUP) + row % BUNDLE;
}

void round_groups(const void *context, int first, int end) {
    const Matmul *p = context;
    const int columns = p->matrix->columns, stretches = CEIL_DIV(columns, STRETCH);
    TileRows *const kernel = kernel_of(p);
    const bool is_wide = kernel != bundled_rows && kernel != unpacked_rows;
    for (int index = first; index < end; index++) {
        const int row = index / stretches, start = index % stretches * STRETCH;
        for (int column = start; column < MIN(start + STRETCH, columns); column += GROUP) {
            const float *x = input_of(p, row) + column;
            float padded[GROUP];
            if (columns - column < GROUP) {
                memset(padded, 0, sizeof padded);
                x = memcpy(padded, x, columns % GROUP * sizeof *x);
            }
            if (p->matrix->is_spread) {
                x = memmove(padded, x, sizeof padded);
                spread(padded, GROUP);
            }
            const size_t group = column / GROUP, place = group * p->count + row;
            Block narrow, *block = is_wide                   ? &narrow
                                   : kernel == unpacked_rows ? (Block *)p->blocks + place
                                                             : first_block(p, row) + group * bundle_size(p, row);
            const Rounding inputs = is_small(p->matrix) ? round_to_bytes(x, GROUP, LONGEST_INPUTS, block->codes)
                                                        : round_to_bytes(x, GROUP, 0, block->codes);
            block->scale = inputs.scale;
            block->start = start_of(inputs, zero_of(p->matrix));
            if (HAS_NARROW_SUMS && is_wide) widen_block(block, (WideBlock *)p->blocks + place);
        }
    }
}

// Computes `vectors` / 2 vectors of each panel, from `lane` on.
INLINE void strip(const int rows, const int vectors, const int bits, const bool is_small, const Matrix *matrix,
                  int tile, int lane, const Block *x, int bundle, float (*out)[TILE]) {
#define OUTPUT(v) ((v) % 2 * PANEL + (v) / 2 * LANES)
    const int groups = CEIL_DIV(matrix->columns, GROUP);
    const size_t plane_bytes = matrix->plane_bytes;
    const uint8_t *round = codes_of(bits, matrix, (size_t)tile * groups, 0) + 4 * lane;
    const uint16_t *scales = scales_of(matrix, (size_t)tile * groups) + lane;
    const bytes levels = levels_of(matrix);
    floats sums[BUNDLE][MOST_VECTORS];  // of a fixed size, or it would not be kept in registers
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
    for (int group = 0; group < groups; group++, x += bundle, scales += TILE) {
        bytes whole[BUNDLE][MOST_VECTORS], weights[STRIDE][MOST_VECTORS];
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vectors; v++) whole[r][v] = four_bytes(&x[r].start);
        rearrange(rows, vectors, whole);
        const uint8_t *codes = round;
        UNROLLED for (int step = 0; step < STEPS; step++) {
            if (step % unit_steps(bits) == 0) prefetch_unit(bits, codes + AHEAD, true);
            UNROLLED for (int v = 0; v < vectors; v++)
                weights[step % STRIDE][v] = weights_of(bits, codes, step, OUTPUT(v), levels);
            if ((step + 1) % STRIDE == 0)
                add_steps(rows, vectors, is_small, weights, x->codes + 4 * (step + 1 - STRIDE), sizeof *x, whole);
            if ((step + 1) % unit_steps(bits)) continue;
            codes = (step + 1) / unit_steps(bits) % PLANES ? codes + plane_bytes : (round += unit_bytes(bits));
            __asm__("" : "+r"(codes));  // one moving pointer, where the compiler would keep one for each step
        }
        rearrange(rows, vectors, whole);
        __builtin_prefetch(scales + AHEAD / 2);
        UNROLLED for (int v = 0; v < vectors; v++) {
            const floats scale = load_halves(scales + OUTPUT(v));
            UNROLLED for (int r = 0; r < rows; r++)
                sums[r][v] = add_group(sums[r][v], is_small, whole[r][v], scale, x[r].scale);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) store(out[r] + lane + OUTPUT(v), sums[r][v]);
#undef OUTPUT
}

// One or two positions take a tile's whole width at once, so that reading memory never pauses for arithmetic.
INLINE void bundle_rows(const int rows, const Matmul *p, int tile, int row, float (*out)[TILE]) {
    const int vectors = rows <= 2 ? TILE / LANES : 2, bundle = bundle_size(p, row);
    const Block *x = first_block(p, row);
    ROLLED for (int lane = 0; lane < PANEL; lane += vectors / 2 * LANES) {
#define STRIP(bits, is_small) strip(rows, vectors, bits, is_small, p->matrix, tile, lane, x, bundle, out)
        if (p->matrix->bits == 8) STRIP(8, false);
        else if (p->matrix->bits == 6) STRIP(6, true);
        else if (!HAS_NARROW_SUMS || is_small(p->matrix)) STRIP(4, true);
        else STRIP(4, false);
#undef STRIP
    }
}

// The compiler makes a kernel for each count, with its sums in registers.
static void bundled_rows(const Matmul *p, int tile, int row, int rows, float (*out)[TILE]) {
    for (int done = 0; done < rows; done += ROWS) {
#define CASE(n) \
    if (n <= ROWS && MIN(ROWS, rows - done) == n) bundle_rows(n, p, tile, row + done, out + done);
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8)
#undef CASE
    }
}

void group_rows(const Matmul *p, int tile, int row, int rows, float (*out)[TILE]) {
    kernel_of(p)(p, tile, row, rows, out);
}
