// The vector operations that the kernels use. vectors/ has a file for each instruction set, and this builds on it.
//
// Each gives LANES, REGISTERS, operations on floats, and `dot`, which adds four products of bytes to each lane.
// Its inputs are signed, and its weights are signed plus WEIGHT_OFFSET. A sum must start by taking that off again.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__  // given a count, it would unroll a function before it is inlined and its sizes are known
#define UNROLLED _Pragma("clang loop unroll(full)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define ROLLED _Pragma("GCC unroll 1")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

#include INSTRUCTIONS

#ifndef WEIGHT_OFFSET
#define WEIGHT_OFFSET 0
#endif

// `add_products` is `dot` for small unsigned codes, in a sum that is then `widened` and multiplied by a small factor.
// A narrow sum is two of 16 bits: one of each step's first two products, and one of its last two.
#ifndef HAS_NARROW_SUMS
#define HAS_NARROW_SUMS false
INLINE bytes add_products(bytes sum, bytes codes, bytes inputs) { return (bytes)dot((ints)sum, codes, inputs); }
INLINE ints as_factor(ints x) { return x; }
INLINE ints widened(bytes sum, ints factor) { return (ints)sum * factor; }
#endif

typedef float unaligned __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

INLINE floats load(const float *from) { return *(const unaligned *)from; }
INLINE void store(float *to, floats x) { *(unaligned *)to = x; }
INLINE floats clamp(floats x, float low, float high) { return lesser(splat(high), greater(splat(low), x)); }
INLINE floats magnitude(floats x) { return (floats)((ints)x & 0x7fffffff); }
INLINE floats choose(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }
INLINE floats as_floats(ints x) { return __builtin_convertvector(x, floats); }

// Reads no more than `count` numbers. Any other lanes are 0.
INLINE floats load_some(const float *from, int count) {
    if (count >= LANES) return load(from);
    float lanes[LANES] = {0};
    return load(memcpy(lanes, from, MAX(count, 0) * sizeof *from));
}

INLINE bytes load_bytes(const void *from) {
    bytes x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE bytes each_byte(uint8_t x) { return (bytes)((words){0} + 0x01010101u * x); }

// As a float, a broadcast is a plain load.
INLINE bytes four_bytes(const void *from) {
    float all;
    memcpy(&all, from, sizeof all);
    return (bytes)splat(all);
}

// The last argument of `dot`
#ifndef HAS_DOT_BY_LANE
INLINE bytes four_inputs(const void *from) { return four_bytes(from); }
#endif

// Takes `count` bits of each byte, from bit `from` on, and puts them at bit `to`.
INLINE bytes bits_of(words x, int from, int count, int to) {
    return (bytes)((from > to ? x >> (from - to) : x << (to - from)) & 0x01010101u * (((1 << count) - 1) << to));
}

// The sums of the first two of every four numbers, and of the last two.
INLINE void sum_by_pairs(floats x, float sums[2]) {
    floats first, last;
    UNROLLED for (int i = 0; i < LANES; i++) first[i] = i % 4 < 2, last[i] = i % 4 >= 2;
    sums[0] = sum_of(x * first), sums[1] = sum_of(x * last);
}

// To within a few units in the last place. It is exactly 0 below -87, and exactly 1 at 0.
INLINE floats exponential(floats x) {
    floats held = clamp(x, -87, 88);
    ints power = rounded(held * 1.442695041f);
    floats rest = fused(as_floats(power), splat(-0.693359375f), held);  // ln 2 in two parts, the first exact
    rest = fused(as_floats(power), splat(2.12194440e-4f), rest);
    floats series = splat(1.0f / 720);
    const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 6; i++) series = fused(series, rest, splat(terms[i]));
    return (floats)(~(x < -87) & (ints)(series * (floats)((power + 127) << 23)));
}

INLINE floats silu(floats x) { return x / (1 + exponential(-x)); }
