// Matrices in the engine's own 8 and 4 bits, and their inputs.
//
// A matrix is read in steps of 4 inputs, each [panel][PANEL][4] codes. An 8-bit code is a weight plus 128. At 4 bits the
// panels share bytes, the first in the low half, and a code indexes the matrix's levels.
//
// The steps, in the order [tile][group][step], are dealt out in turn to PLANES parts of the matrix, since a core reads
// memory faster along several streams than along one. After the planes come the float16 scales, [tile][group][TILE].
#pragma once
#include "byte_products.h"
#include "kernels.h"

// A narrow sum takes a whole group of 4-bit weights. It cannot overflow, since the product of two vectors is at most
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

INLINE int step_bytes(int bits) { return 4 * TILE * bits / 8; }

// `group` counts from the start of the matrix.
INLINE uint8_t *codes_of(const Matrix *matrix, size_t group, int step) {
    return matrix->data + step % PLANES * matrix->plane_bytes +
           (group * STEPS + step) / PLANES * step_bytes(matrix->bits);
}

INLINE uint16_t *scales_of(const Matrix *matrix, size_t group) {
    return (uint16_t *)(matrix->data + PLANES * matrix->plane_bytes) + group * TILE;
}

INLINE bool has_small_levels(const Matrix *matrix) { return matrix->bits == 4 && matrix->version > 1; }
INLINE bool is_narrow(const Matrix *matrix) { return HAS_NARROW_SUMS && has_small_levels(matrix); }

// The levels, in the form that `add_steps` takes
INLINE bytes levels_of(const Matrix *matrix) {
    int8_t levels[16];
    const int8_t *own = has_small_levels(matrix) ? LEVELS : WIDE_LEVELS;
    for (int i = 0; i < 16; i++) levels[i] = own[i] + (is_narrow(matrix) ? LEVEL_ZERO : WEIGHT_OFFSET);
    return table_of(levels);
}

// The weights of one step, for LANES outputs of a tile from `output` on
INLINE bytes weights_of(const int bits, const uint8_t *step, int output, bytes levels) {
    if (bits == 8) return load_bytes(step + 4 * output) ^ each_byte(128 - WEIGHT_OFFSET);
    return looked_up(levels, bits_of((words)load_bytes(step + 4 * (output % PANEL)), output / PANEL * 4, 4, 0));
}

INLINE floats add_group(floats sum, const bool is_narrow, bytes whole, floats scale, float input_scale) {
    const ints total = is_narrow ? widened(whole, as_factor((ints){0} + 1)) : (ints)whole;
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
