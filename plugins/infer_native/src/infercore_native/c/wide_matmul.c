// Matmuls of many positions by weights of 8 bits, on x86 without VNNI, where the ports that multiply are the limit.
//
// Each group of weights is widened to 16 bits once, for all the positions. Winograd's inner product then halves the
// multiplications: x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1, where the last two terms are summed ahead. The
// integer sums are exact, so the results are those of the other kernels to the last bit.
#include "quantised.h"

#if HAS_NARROW_SUMS

enum { ROWS = 4, VECTORS = 2, STRIPS = TILE / (VECTORS * LANES) };

// One group of two vectors. A lane has one output's first and third weights of a step, or its second and fourth.
typedef struct {
    bytes even[STEPS][VECTORS], odd[STEPS][VECTORS];
    ints start[VECTORS];
    floats scale[VECTORS];
} WideStrip;

INLINE void widen(const int bits, const Matrix *matrix, size_t group, bytes levels, WideStrip *strips) {
    const Matrix own = *matrix;  // which the stores cannot change
    ints start[STRIPS * VECTORS] = {0};
    ROLLED for (size_t step = 0; step < STEPS; step++) {
        const uint8_t *codes = codes_of(bits, &own, group, step);
        prefetch_unit(bits, codes + STEPS / PLANES * unit_bytes(bits), false);  // the next group's
        UNROLLED for (int v = 0; v < STRIPS * VECTORS; v++) {
            const bytes four = weights_of(bits, codes, step, v * LANES, levels);
            const bytes even = OP(srai_epi16)(OP(slli_epi16)(four, 8), 8), odd = OP(srai_epi16)(four, 8);
            strips[v / VECTORS].even[step][v % VECTORS] = even, strips[v / VECTORS].odd[step][v % VECTORS] = odd;
            start[v] -= (ints)OP(madd_epi16)(even, odd);
        }
    }
    __builtin_prefetch(scales_of(matrix, group + 1), 0, 2);
    UNROLLED for (int v = 0; v < STRIPS * VECTORS; v++) {
        strips[v / VECTORS].start[v % VECTORS] = start[v];
        strips[v / VECTORS].scale[v % VECTORS] = load_halves(scales_of(matrix, group) + v * LANES);
    }
}

INLINE void add_strip(const int rows, const WideStrip *w, const WideBlock *x, float *out) {
    ints whole[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) whole[r][v] = w->start[v] + (ints)four_bytes(&x[r].start);
    ROLLED for (int step = 0; step < STEPS; step++) {
        const bytes even0 = w->even[step][0], even1 = w->even[step][1], odd0 = w->odd[step][0], odd1 = w->odd[step][1];
        UNROLLED for (int r = 0; r < rows; r++) {
            bytes even = four_bytes(x[r].codes + 4 * step), odd = four_bytes(x[r].codes + 4 * step + 2), a, b;
            // This takes sixteen registers. Left to itself, GCC puts off the additions, and runs out of them.
            __asm__ volatile("vpaddw %2, %8, %4; vpaddw %3, %6, %5; vpmaddwd %4, %5, %4; vpaddd %4, %0, %0;"
                             "vpaddw %2, %9, %2; vpaddw %3, %7, %3; vpmaddwd %2, %3, %2; vpaddd %2, %1, %1"
                             : "+x"(whole[r][0]), "+x"(whole[r][1]), "+x"(even), "+x"(odd), "=&x"(a), "=&x"(b)
                             : "x"(even0), "x"(even1), "x"(odd0), "x"(odd1)
                             : "memory");
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            float *sum = out + r * TILE + v * LANES;
            store(sum, fused(as_floats(whole[r][v]), w->scale[v] * x[r].scale, load(sum)));
        }
    }
}

void widen_block(const Block *block, WideBlock *to) {
    const __m128i order = _mm_setr_epi8(0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15);
    __v8si products = {0};
    for (int i = 0; i < GROUP; i += 16) {
        const __m128i narrow = _mm_loadu_si128((const void *)(block->codes + i));
        const __m256i codes = _mm256_cvtepi8_epi16(_mm_shuffle_epi8(narrow, order));
        memcpy(to->codes + i, &codes, sizeof codes);
        products += (__v8si)_mm256_madd_epi16(codes, _mm256_srli_epi64(codes, 32));
    }
    to->scale = block->scale, to->start = -(products[0] + products[2] + products[4] + products[6]);
}

void wide_rows(const Matmul *p, int tile, int row, int rows, float (*out)[TILE]) {
    const size_t groups = CEIL_DIV(p->matrix->columns, GROUP);
    const bytes levels = levels_of(p->matrix);
    WideStrip strips[STRIPS];
    memset(out, 0, rows * sizeof *out);
    for (size_t group = 0; group < groups; group++) {
        const WideBlock *x = (const WideBlock *)p->blocks + group * p->count + row;
        if (p->matrix->bits == 8) widen(8, p->matrix, tile * groups + group, levels, strips);
        else widen(4, p->matrix, tile * groups + group, levels, strips);
        for (int done = 0; done < rows; done += ROWS) {
            UNROLLED for (size_t at = 0; at < ROWS * sizeof *x; at += 64)
                __builtin_prefetch((const char *)(x + done + ROWS) + at);
            ROLLED for (int strip = 0; strip < STRIPS; strip++) {
#define CASE(n) \
    if (MIN(ROWS, rows - done) == n) add_strip(n, strips + strip, x + done, out[done] + strip * VECTORS * LANES);
                CASE(4) CASE(3) CASE(2) CASE(1)
#undef CASE
            }
        }
    }
}

#endif
