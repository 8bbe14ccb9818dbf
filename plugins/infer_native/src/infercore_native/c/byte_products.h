// What every quantised matmul shares: rounding its inputs to bytes, and the inner loop.
#pragma once
#include <math.h>

#include "vectors.h"

#ifndef HAS_SQUARES
#define HAS_SQUARES false
#endif

enum {
    STRIDE = HAS_SQUARES ? 2 : 1,  // steps of four inputs that are multiplied at once
    MOST_VECTORS = 8,
};

// Without it, GCC keeps on the stack what later code could as cheaply load from where it was.
#define LOAD_AGAIN __asm__ volatile("" ::: "memory")

typedef struct {
    float scale;
    int32_t sums[2];  // of the codes, as a narrow sum divides them
} Rounding;

// If there is a `longest`, the codes that go to one narrow sum have a Euclidean length of no more than that.
INLINE Rounding round_to_bytes(const float *x, const int count, const float longest, int8_t *codes) {
    floats largest = {0}, poison = {0}, squares = {0}, total = {0};
    UNROLLED for (int i = 0; i < count; i += LANES) {
        largest = greater(largest, magnitude(load(x + i)));
        poison += load(x + i) * 0;  // a NaN must reach the logits, and a maximum would drop it
    }
    float top = max_of(largest), factor = top > 1e-30f ? 127 / top : 0, sums[2];
    if (longest) {
        UNROLLED for (int i = 0; i < count; i += LANES)
            squares = fused(load(x + i) * factor, load(x + i) * factor, squares);
        sum_by_pairs(squares, sums);
        const float excess = sqrtf(MAX(sums[0], sums[1])) / (longest - sqrtf(count / 2) / 2);  // rounding adds to it
        if (excess > 1) top *= excess, factor /= excess;
    }
    UNROLLED for (int i = 0; i < count; i += LANES) {
        const ints own = rounded(load(x + i) * factor);
        store_int8(codes + i, own), total += as_floats(own);
    }
    sum_by_pairs(clamp(total, -32768, 32768), sums);
    return (Rounding){top / 127 + sum_of(poison), {sums[0], sums[1]}};
}

// What a sum of `add_products` starts with, to take `zero` off each code.
INLINE int32_t start_of(Rounding inputs, int zero) {
    const int32_t low = -zero * inputs.sums[0], high = -zero * inputs.sums[1];
    return HAS_NARROW_SUMS ? (int32_t)((uint16_t)low | (uint32_t)high << 16) : low + high;
}

// Call it on the sums before the first `add_steps`, and after the last.
INLINE void rearrange(const int rows, const int vectors, bytes (*sums)[MOST_VECTORS]) {
#if HAS_SQUARES
    UNROLLED for (int r = 0; r + 1 < rows; r += 2)
        UNROLLED for (int v = 0; v < vectors; v++) swap_corners(&sums[r][v], &sums[r + 1][v]);
#endif
}

// Adds STRIDE steps of `codes`, times each position's inputs, by `add_products` if the codes `are_small`, or by `dot`.
INLINE void add_steps(const int rows, const int vectors, const bool are_small, bytes (*codes)[MOST_VECTORS],
                      const int8_t *x, size_t x_stride, bytes (*sums)[MOST_VECTORS]) {
    const int paired = HAS_SQUARES ? rows / 2 * 2 : 0;
#if HAS_SQUARES
    UNROLLED for (int r = 0; r < paired; r += 2)
        UNROLLED for (int v = 0; v < vectors; v++)
            add_squares(&sums[r][v], &sums[r + 1][v], codes[0][v], codes[1][v], x + r * x_stride,
                        x + (r + 1) * x_stride);
#endif
    UNROLLED for (int r = paired; r < rows; r++) {
        UNROLLED for (int step = 0; step < STRIDE; step++) {
            const bytes four = four_inputs(x + r * x_stride + 4 * step);
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[r][v] = are_small ? add_products(sums[r][v], codes[step][v], four)
                                       : (bytes)dot((ints)sums[r][v], codes[step][v], four);
        }
    }
}
