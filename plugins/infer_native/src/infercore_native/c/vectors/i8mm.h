// NEON with a matmul of two positions by two outputs, as on Graviton 3 and Apple's M2. One alone uses `dot`.
#define HAS_SQUARES true
#include "dotprod.h"

// Turns two positions' sums of four outputs into two squares, each of both positions and two outputs, or back again.
INLINE void swap_corners(bytes *a, bytes *b) {
    const int64x2_t first = (int64x2_t)*a, second = (int64x2_t)*b;
    *a = (bytes)vzip1q_s64(first, second), *b = (bytes)vzip2q_s64(first, second);
}

// Adds two steps of weights, times eight inputs at each of `x` and `y`, to the squares.
INLINE void add_squares(bytes *a, bytes *b, bytes first, bytes second, const int8_t *x, const int8_t *y) {
    const int8x16_t inputs = vcombine_s8(vld1_s8(x), vld1_s8(y));
    *a = (bytes)vmmlaq_s32((int32x4_t)*a, inputs, (bytes)vzip1q_s32((int32x4_t)first, (int32x4_t)second));
    *b = (bytes)vmmlaq_s32((int32x4_t)*b, inputs, (bytes)vzip2q_s32((int32x4_t)first, (int32x4_t)second));
    __asm__ volatile("" : "+w"(*a), "+w"(*b));  // or clang puts off the sums, and runs out of registers
}
