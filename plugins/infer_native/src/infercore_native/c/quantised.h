// Matrices in the engine's own 8, 6 and 4 bits, and their inputs.
//
// A matrix is read in steps of 4 inputs, each with a line of [PANEL][4] codes for either panel.
// - At 8 bits, a code is a weight plus 128.
// - At 6 bits, it is a weight plus 32. Two steps make a unit of three lines, whose top two bits hold the fourth.
// - At 4 bits, it indexes the matrix's levels. The panels share a line, the first in the low half of each byte.
//
// The steps or units, in the order [tile][group][step], are dealt out in turn to PLANES parts of the matrix, since a
// core reads memory faster along several streams than along one. Then come float16 scales, [tile][group][TILE].
#pragma once
#include "byte_products.h"
#include "kernels.h"

// A narrow sum takes a whole group of small weights. It cannot overflow, since the product of two vectors is at most
// that of their lengths, and the quantiser and the rounding of inputs keep to these.
enum { LONGEST_WEIGHTS = 102, LONGEST_INPUTS = 32767 / LONGEST_WEIGHTS, LEVEL_ZERO = 32 };

// A search placed these for bell-shaped weights. A scale's sign puts a group's largest at the far end.
static const int8_t LEVELS[16] = {-32, -24, -19, -15, -11, -8, -5, -2, 0, 3, 6, 9, 12, 16, 21, 29};
// Those of version 1, which are too large for narrow sums
static const int8_t WIDE_LEVELS[16] = {-127, -94, -73, -56, -42, -30, -19, -9, 1, 10, 21, 32, 45, 60, 80, 107};

typedef struct {
    int8_t codes[GROUP];
    float scale;
    int32_t start;
} Block;

INLINE int unit_steps(int bits) { return bits == 6 ? 2 : 1; }
INLINE int unit_bytes(int bits) { return unit_steps(bits) * 4 * TILE * bits / 8; }

// The unit that has a step. `group` counts from the start of the matrix.
INLINE uint8_t *codes_of(const int bits, const Matrix *matrix, size_t group, size_t step) {
    const size_t unit = step / unit_steps(bits), rounds = STEPS / unit_steps(bits) / PLANES;
    return matrix->data + unit % PLANES * matrix->plane_bytes + (group * rounds + unit / PLANES) * unit_bytes(bits);
}

INLINE void prefetch_unit(const int bits, const uint8_t *unit, const bool is_near) {
    UNROLLED for (int line = 0; line < unit_bytes(bits); line += 64) {
        if (is_near) __builtin_prefetch(unit + line);
        else __builtin_prefetch(unit + line, 0, 2);
    }
}

INLINE uint16_t *scales_of(const Matrix *matrix, size_t group) {
    return (uint16_t *)(matrix->data + PLANES * matrix->plane_bytes) + group * TILE;
}

INLINE bool is_small(const Matrix *matrix) { return matrix->bits < 8 && matrix->version > 1; }

// What `weights_of` gives for a weight of 0
INLINE int zero_of(const Matrix *matrix) { return is_small(matrix) ? LEVEL_ZERO : WEIGHT_OFFSET; }

INLINE bytes levels_of(const Matrix *matrix) {
    int8_t levels[16];
    const int8_t *own = is_small(matrix) ? LEVELS : WIDE_LEVELS;
    for (int i = 0; i < 16; i++) levels[i] = own[i] + zero_of(matrix);
    return table_of(levels);
}

// The weights of one step, for LANES outputs of a tile from `output` on
INLINE bytes weights_of(const int bits, const uint8_t *unit, int step, int output, bytes levels) {
#define LINE(index) (words) load_bytes(unit + 4 * ((index) * PANEL + output % PANEL))
    const int panel = output / PANEL, own = step % 2 * 2 + panel;
    if (bits == 8) return (bytes)LINE(panel) ^ each_byte(128 - WEIGHT_OFFSET);
    if (bits == 4) return looked_up(levels, bits_of(LINE(0), 4 * panel, 4, 0));
    if (own < 3) return bits_of(LINE(own), 0, 6, 0);
    return bits_of(LINE(0), 6, 2, 0) | bits_of(LINE(1), 6, 2, 2) | bits_of(LINE(2), 6, 2, 4);
#undef LINE
}

INLINE floats add_group(floats sum, const bool is_small, bytes whole, floats scale, float input_scale) {
    const ints total = is_small ? widened(whole, as_factor((ints){0} + 1)) : (ints)whole;
    return fused(as_floats(total), scale * input_scale, sum);
}

// For many positions, whose Blocks lie as [group][position]
TileRows unpacked_rows;

// The same where sums are narrow and the weights too large for them. It has inputs of 16 bits, with the middle two of
// each four swapped.
typedef struct {
    int16_t codes[GROUP];
    float scale;
    int32_t start;
} WideBlock;

void widen_block(const Block *block, WideBlock *to);

TileRows wide_rows;
