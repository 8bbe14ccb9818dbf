// Decodes a run of weights in a block format to bytes, with a scale and an offset that give the exact values.
#pragma once
#include "layout.h"

// Of LANES outputs. A weight is code * scale + offset, or in Q6_K (code - 32) * scale * the factor of its half.
// Where sums are narrow, a code of eight bits is held as two of four, the high ones after all the low.
typedef struct {
    bytes codes[2 * RUN_STEPS];
    ints factors[2];
    floats scale, offset;
} Run;

// Each is a level of the format, plus 128 or plus 12.
static const uint8_t IQ4_LEVELS[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
static const uint8_t FP4_LEVELS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

enum {
    BYTE_ZERO = HAS_NARROW_SUMS ? 128 : WEIGHT_OFFSET,
    ZERO = FORMAT == Q4_0 ? 8 : FORMAT == Q5_0 ? 16 : FORMAT == MXFP4 ? 12 : BYTE_ZERO,  // the code for it
    IS_LEVELLED = FORMAT == IQ4_NL || FORMAT == IQ4_XS || FORMAT == MXFP4,
    IS_SPLIT = HAS_NARROW_SUMS && (FORMAT == Q8_0 || FORMAT == IQ4_NL || FORMAT == IQ4_XS),
};

INLINE words code_word(const Place *at, int vector, int word) {
    return (words)load_bytes(line_of(at, word) + vector * sizeof(bytes));
}

INLINE words other_word(const Place *at, int vector, int word) {
    return (words)load_bytes(at->rest + word * LINE + vector * sizeof(bytes));
}

// `index` counts the runs of a block.
INLINE bytes stored_codes(const Place *at, int vector, int index, int step) {
#define WORD(word) code_word(at, vector, word)
    switch (FORMAT) {
    case Q8_0:
        return (bytes)WORD(step) ^ each_byte(BYTE_ZERO);
    case Q4_K:
        return bits_of(WORD(index / 2 * 8 + step), index % 2 * 4, 4, 0);
    case Q5_K:
        return bits_of(WORD(8 + index / 2 * 8 + step), index % 2 * 4, 4, 0) | bits_of(WORD(step), index, 1, 4);
    case Q6_K:
        return bits_of(WORD(index / 4 * 16 + index % 2 * 8 + step), index / 2 % 2 * 4, 4, 0) |
               bits_of(WORD(32 + index / 4 * 8 + step), index % 4 * 2, 2, 4);
    case Q5_0:
        return bits_of(WORD(step % 4), step / 4 * 4, 4, 0) | bits_of(other_word(at, vector, 0), step, 1, 4);
    default:
        return bits_of(WORD(4 * index + step % 4), step / 4 * 4, 4, 0);
    }
#undef WORD
}

// A run's six bits of scale, or with `which` 1 of minimum, in Q4_K and Q5_K.
INLINE floats six_bits(const Place *at, int vector, int index, int which) {
    const words first = other_word(at, vector, 1 + which), last = other_word(at, vector, 3);
    const int shift = index % 4 * 8;
    if (index < 4) return as_floats((ints)(first >> shift & 63));
    return as_floats((ints)((last >> (shift + 4 * which) & 15) | (first >> (shift + 2) & 48)));
}

INLINE void decode_scales(const Place *at, int vector, int index, Run *run) {
    const uint8_t *scales = at->rest + SHAPE.other_words * LINE + vector * LANES * SHAPE.scale_bytes;
    if (FORMAT == Q4_K || FORMAT == Q5_K) {
        const words both = other_word(at, vector, 0);
        run->scale = low_halves(both) * six_bits(at, vector, index, 0);
        run->offset = -low_halves(both >> 16) * six_bits(at, vector, index, 1);
        return;
    }
    if (FORMAT == Q4_1) {
        const words both = other_word(at, vector, 0);
        run->scale = low_halves(both), run->offset = low_halves(both >> 16);
        return;
    }
    if (FORMAT == IQ4_XS) {
        const words first = other_word(at, vector, 0), low = other_word(at, vector, 1) >> 4 * index & 15;
        run->scale = low_halves(first) * as_floats((ints)(low | (first >> (12 + 2 * index) & 48)) - 32);
    } else if (FORMAT == MXFP4) {
        const words power = (words)load_int8(scales) & 255;  // the scale is 2 ** (power - 128), which may be subnormal
        run->scale = choose(power == 0, splat(0x1p-127f), (floats)(power << 23)) * 0.5f;
    } else {
        run->scale = load_halves(scales);
    }
    if (FORMAT == Q6_K) {
        const words four = other_word(at, vector, index / 2);
        UNROLLED for (int half = 0; half < 2; half++)
            run->factors[half] = as_factor((ints)(four << (24 - index % 2 * 16 - half * 8)) >> 24);
    } else {
        run->offset = run->scale * -(float)ZERO;
    }
}

INLINE void decode_run(const Place *at, int vector, int index, Run *run) {
    const uint8_t sign = FORMAT == MXFP4 ? 0 : 128 - BYTE_ZERO;
    const bytes levels = table_of(FORMAT == MXFP4 ? FP4_LEVELS : IQ4_LEVELS) ^ each_byte(sign);
    UNROLLED for (int step = 0; step < RUN_STEPS; step++) {
        const bytes stored = stored_codes(at, vector, index, step);
        UNROLLED for (int high = 0; high <= IS_SPLIT; high++) {
            const bytes source = IS_LEVELLED ? levels : stored;
            const bytes own = IS_SPLIT ? bits_of((words)source, 4 * high, 4, 0) : source;
            run->codes[high * RUN_STEPS + step] = IS_LEVELLED ? looked_up(own, stored) : own;
        }
    }
    decode_scales(at, vector, index, run);
}
