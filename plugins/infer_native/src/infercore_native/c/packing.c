// Lays a matrix out in tiles, and quantises it. Each lane of a vector works on one output.
#include "kernels.h"

// Lloyd's algorithm placed these for bell-shaped weights. A scale's sign puts a group's largest at the far end.
const int8_t LEVELS[16] = {-127, -94, -73, -56, -42, -30, -19, -9, 1, 10, 21, 32, 45, 60, 80, 107};

enum { TRIALS = 8 };  // scales to try, for each sign

INLINE floats in_half_precision(floats x) {
    uint16_t halves[LANES];
    store_halves(halves, clamp(x, -65504, 65504));
    return load_halves(halves);
}

INLINE floats inverse(floats x) { return choose(x == 0, splat(0), 1 / x); }

INLINE floats nearest_level(floats x, ints *index) {
    floats level = splat(LEVELS[0]);
    *index = (ints){0};
    UNROLLED for (int i = 1; i < 16; i++) {
        ints is_above = x > (LEVELS[i - 1] + LEVELS[i]) / 2.0f;
        level = choose(is_above, splat(LEVELS[i]), level);
        *index -= is_above;
    }
    return level;
}

// Tries grids that reach more and less of the range, and fits each one's scale by weighted least squares.
static floats search_scale(const floats *weights, const float *importance, floats largest) {
    floats best = {0}, best_energy = {0};
    for (int trial = 0; trial < 2 * TRIALS; trial++) {
        const float reach = (trial % 2 ? -127 : 127) * (0.92f + 0.045f * (trial / 2));
        floats factor = inverse(largest) * reach, agreement = {0}, power = {0};
        for (int i = 0; i < GROUP; i++) {
            ints unused;
            floats level = nearest_level(weights[i] * factor, &unused), weighted = level * importance[i];
            agreement += weighted * weights[i], power += weighted * level;
        }
        floats scale = agreement * inverse(power), energy = scale * agreement;
        best = choose(energy > best_energy, scale, best);
        best_energy = greater(energy, best_energy);
    }
    return best;
}

static void pack_group(const floats *weights, const float *importance, const Matrix *matrix, size_t group, int output) {
    const int bits = matrix->bits;
    floats largest = {0}, poison = {0};
    for (int i = 0; i < GROUP; i++) largest = greater(largest, magnitude(weights[i])), poison += weights[i] * 0;
    floats scale = in_half_precision(bits == 8 ? largest / 127 : search_scale(weights, importance, largest));
    store_halves(scales_of(matrix, group) + output, scale + poison);
    for (int step = 0; step < STEPS; step++) {
        ints word = {0}, code;
        for (int i = 0; i < 4; i++) {
            floats scaled = weights[4 * step + i] * inverse(scale);
            if (bits == 8) code = rounded(clamp(scaled, -127, 127)) + 128;
            else nearest_level(scaled, &code);
            word |= code << 8 * i;
        }
        uint8_t *to = codes_of(matrix, group, step) + 4 * (bits == 8 ? output : output % PANEL);
        if (bits == 4 && output >= PANEL) word = word << 4 | (ints)load_bytes(to);
        memcpy(to, &word, sizeof word);
    }
}

// Writes whole tiles, from row `first` up to `end`, given just those `rows`. `importance` weighs each input's error,
// and is padded to whole groups.
EXPORT void pack(const Matrix *matrix, int first, int end, const float *rows, const float *importance) {
    const size_t columns = matrix->columns, groups = CEIL_DIV(columns, GROUP);
    for (int row = first; row < end; row += LANES, rows += LANES * columns) {
        for (size_t column = 0; column < columns; column += GROUP) {
            const int count = MIN(GROUP, columns - column), tile = row / TILE;
            floats weights[GROUP] = {0};
            for (int lane = 0; lane < LANES; lane++)
                for (int i = 0; i < count; i++) weights[i][lane] = rows[lane * columns + column + i];
            if (matrix->bits != 32) {
                pack_group(weights, importance + column, matrix, tile * groups + column / GROUP, row % TILE);
                continue;
            }
            float *to = (float *)matrix->data + (tile * columns + column) * TILE + row % TILE;
            for (int i = 0; i < count; i++) store(to + i * TILE, weights[i]);
        }
    }
}
