// Lays a matrix out in tiles, and quantises it. Each lane of a vector works on one output.
#include "hadamard.h"
#include "quantised.h"

enum { TRIALS = 10 };  // scales to try, for each sign

INLINE floats in_half_precision(floats x) {
    uint16_t halves[LANES];
    store_halves(halves, clamp(x, -65504, 65504));
    return load_halves(halves);
}

INLINE floats inverse(floats x) { return choose(x == 0, splat(0), 1 / x); }

// At 4 or 6 bits
INLINE floats nearest_level(int bits, floats x, ints *index) {
    if (bits == 6) {
        *index = rounded(clamp(x, -LEVEL_ZERO, LEVEL_ZERO - 1)) + LEVEL_ZERO;
        return as_floats(*index - LEVEL_ZERO);
    }
    floats level = splat(LEVELS[0]);
    *index = (ints){0};
    UNROLLED for (int i = 1; i < 16; i++) {
        ints is_above = x > (LEVELS[i - 1] + LEVELS[i]) / 2.0f;
        level = choose(is_above, splat(LEVELS[i]), level);
        *index -= is_above;
    }
    return level;
}

// The greater of a group's two sums of squares, as a narrow sum divides it
INLINE floats longer_half(const floats *x) {
    floats squares[2] = {0};
    for (int i = 0; i < GROUP; i += 4)
        UNROLLED for (int j = 0; j < 4; j++) squares[j / 2] += x[i + j] * x[i + j];
    return greater(squares[0], squares[1]);
}

INLINE ints are_too_long(const floats *levels) { return longer_half(levels) > LONGEST_WEIGHTS * LONGEST_WEIGHTS; }

INLINE void round_to_levels(int bits, const floats *weights, floats factor, floats *levels) {
    ints unused;
    for (int i = 0; i < GROUP; i++) levels[i] = nearest_level(bits, weights[i] * factor, &unused);
}

// Tries grids that reach more and less of the range, and fits each one's scale by weighted least squares.
static floats search_scale(int bits, const floats *weights, const float *importance, floats largest) {
    floats levels[GROUP], best = {0}, best_energy = {0};
    for (int i = 0; i < GROUP; i++) levels[i] = weights[i] * inverse(largest);
    floats reach = longer_half(levels);  // the level of the largest weight, unless that would make them too long
    for (int lane = 0; lane < LANES; lane++)
        reach[lane] = MIN(LEVEL_ZERO, LONGEST_WEIGHTS / sqrtf(reach[lane] + 1e-9f));
    for (int trial = 0; trial < 2 * TRIALS; trial++) {
        floats agreement = {0}, power = {0};
        const float share = (trial % 2 ? -1 : 1) * (0.8f + 0.04f * (trial / 2));
        round_to_levels(bits, weights, inverse(largest) * reach * share, levels);
        for (int i = 0; i < GROUP; i++) {
            const floats weighted = levels[i] * importance[i];
            agreement += weighted * weights[i], power += weighted * levels[i];
        }
        const floats scale = agreement * inverse(power);
        const floats energy = choose(are_too_long(levels), splat(0), scale * agreement);
        best = choose(energy > best_energy, scale, best);
        best_energy = greater(energy, best_energy);
    }
    return best;
}

// Returns the nearest float16 scale, or a larger one where its levels would be too long.
static floats safe_scale(int bits, const floats *weights, floats scale) {
    for (floats levels[GROUP];;) {
        round_to_levels(bits, weights, inverse(in_half_precision(scale)), levels);
        const ints grows = are_too_long(levels) & (magnitude(scale) < 65504);
        if (max_of(as_floats(-grows)) == 0) return in_half_precision(scale);
        scale = choose(grows, scale * 1.02f, scale);
    }
}

// Writes `count` bits of each byte, from bit `from` on, at bit `at` of the bytes in memory.
INLINE void put_bits(uint8_t *to, words codes, int from, int count, int at) {
    const bytes others = load_bytes(to) & ~bits_of(~(words){0}, 0, count, at);
    const bytes all = others | bits_of(codes, from, count, at);
    memcpy(to, &all, sizeof all);
}

// The inverse of `weights_of`
static void put_codes(int bits, uint8_t *unit, int step, int output, words codes) {
    const int panel = output / PANEL, own = step % 2 * 2 + panel, line = 4 * PANEL;
    uint8_t *to = unit + 4 * (output % PANEL);
    if (bits == 8) put_bits(to + panel * line, codes, 0, 8, 0);
    else if (bits == 4) put_bits(to, codes, 0, 4, 4 * panel);
    else if (own < 3) put_bits(to + own * line, codes, 0, 6, 0);
    else for (int i = 0; i < 3; i++) put_bits(to + i * line, codes, 2 * i, 2, 6);
}

static void pack_group(const floats *weights, const float *importance, const Matrix *matrix, size_t group, int output) {
    const int bits = matrix->bits;
    floats largest = {0}, poison = {0};
    for (int i = 0; i < GROUP; i++) largest = greater(largest, magnitude(weights[i])), poison += weights[i] * 0;
    const floats scale = bits == 8 ? in_half_precision(largest / 127)
                                   : safe_scale(bits, weights, search_scale(bits, weights, importance, largest));
    store_halves(scales_of(matrix, group) + output, scale + poison);
    for (int step = 0; step < STEPS; step++) {
        words word = {0};
        ints code;
        for (int i = 0; i < 4; i++) {
            floats scaled = weights[4 * step + i] * inverse(scale);
            if (bits == 8) code = rounded(clamp(scaled, -127, 127)) + 128;
            else nearest_level(bits, scaled, &code);
            word |= (words)code << 8 * i;
        }
        put_codes(bits, codes_of(bits, matrix, group, step), step, output, word);
    }
}

// Writes whole tiles, from row `first` up to `end`, given just those `rows`. `importance` weighs each input's error,
// and is padded to whole groups.
EXPORT void pack(const Matrix *matrix, int first, int end, const float *rows, const float *importance) {
    const size_t columns = matrix->columns, groups = CEIL_DIV(columns, GROUP);
    for (int row = first; row < end; row += LANES, rows += LANES * columns) {
        for (size_t column = 0; column < columns; column += GROUP) {
            const int count = MIN(GROUP, columns - column), tile = row / TILE;
            floats weights[GROUP];
            for (int lane = 0; lane < LANES; lane++) {
                float own[GROUP] = {0};
                memcpy(own, rows + lane * columns + column, count * sizeof *own);
                if (matrix->is_spread) spread(own, GROUP);
                for (int i = 0; i < GROUP; i++) weights[i][lane] = own[i];
            }
            if (matrix->bits != 32) {
                pack_group(weights, importance + column, matrix, tile * groups + column / GROUP, row % TILE);
                continue;
            }
            float *to = (float *)matrix->data + (tile * columns + column) * TILE + row % TILE;
            for (int i = 0; i < count; i++) store(to + i * TILE, weights[i]);
        }
    }
}
