// The inner loop of every matmul in floats: of unquantised weights, and of attention.
#pragma once
#include "vectors.h"

enum { FLOAT_ROWS = 6, MOST_FLOAT_VECTORS = 8 };

// `item` is the size of a float32, a float16 or an int8.
INLINE floats load_items(const int item, const void *from) {
    return item == 4 ? load(from) : item == 2 ? load_halves(from) : as_floats(load_int8(from));
}

// Adds the product of `a` [rows, depth] and `b` [depth, vectors * LANES] to `c`. The strides count elements.
INLINE void add_matmul(const int rows, const int vectors, const int item, int depth, const float *a, size_t a_stride,
                       const char *b, size_t b_stride, float *c, size_t c_stride, ptrdiff_t ahead) {
    floats sums[FLOAT_ROWS][MOST_FLOAT_VECTORS], parts[MOST_FLOAT_VECTORS];  // fixed sizes keep them in registers
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = load(c + r * c_stride + v * LANES);
    for (int k = 0; k < depth; k++, b += b_stride * item) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            if (v * LANES * item % 64 == 0) __builtin_prefetch(b + ahead + v * LANES * item, 0, 2);
            parts[v] = load_items(item, b + v * LANES * item);
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            floats factor = splat(a[r * a_stride + k]);
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = fused(factor, parts[v], sums[r][v]);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) store(c + r * c_stride + v * LANES, sums[r][v]);
}
