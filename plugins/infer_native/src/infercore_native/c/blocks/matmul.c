// Matmuls with a matrix in a block format. The weights are exact, and each run of inputs is rounded to 8 bits.
//
// One position decodes weights in registers. Several share a span of them, decoded once. The sums are the same.
#include "decoding.h"

enum {
    ROWS = REGISTERS == 32 ? 6 : 5,  // positions at once, as far as there are registers
    AHEAD = 512,  // bytes between a weight's prefetch and its use, in each plane
    MOST_NEAR = 1 << 19,  // inputs that stay in a core's own caches from one tile to the next
    PIECES = 1 + (FORMAT == Q6_K || (HAS_NARROW_SUMS && (FORMAT == Q5_0 || FORMAT == Q5_K || FORMAT == MXFP4))),
    HAS_MINIMUM = FORMAT == Q4_1 || FORMAT == Q4_K || FORMAT == Q5_K,
    HAS_STARTS = FORMAT == Q6_K || !(HAS_NARROW_SUMS || HAS_MINIMUM),  // in place of a multiplication by the offset
};

// They lie as [span][position][run].
typedef struct {
    int8_t codes[RUN];
    float scale, sum;
    int32_t starts[2];  // what the sum of each piece begins with, to take the code for zero off each code
} Inputs;

// Of half a run
INLINE Rounding summed(const int8_t *codes) {
    ints total = {0};
    float sums[2];
    UNROLLED for (int i = 0; i < RUN / 2; i += LANES) total += load_int8(codes + i);
    sum_by_pairs(as_floats(total), sums);
    return (Rounding){.sums = {sums[0], sums[1]}};
}

EXPORT void round_runs(const void *context, int first, int end) {
    const Matmul *p = context;
    const size_t runs = p->matrix->columns / RUN, spans = CEIL_DIV(runs, SPAN);
    for (size_t index = first; index < (size_t)end; index++) {
        const size_t row = index / spans, span = index % spans;
        Inputs *to = (Inputs *)p->blocks + (span * p->count + row) * SPAN;
        for (size_t run = span * SPAN; run < MIN((span + 1) * SPAN, runs); run++, to++) {
            const Rounding inputs = round_to_bytes(input_of(p, row) + run * RUN, RUN, 0, to->codes);
            const int whole = inputs.sums[0] + inputs.sums[1];
            to->scale = inputs.scale, to->sum = inputs.scale * whole, to->starts[0] = -ZERO * whole;
            UNROLLED for (int half = 0; FORMAT == Q6_K && half < 2; half++)
                to->starts[half] = start_of(summed(to->codes + half * RUN / 2), 32);
        }
    }
}

// Sums `steps` steps from `first` on, for each position and for one or two lists of `codes`.
INLINE void sum_steps(const int rows, const int lists, const bytes *codes[2], const int first, const int steps,
                      const Inputs *x, bytes (*partial)[MOST_VECTORS]) {
    bytes weights[STRIDE][MOST_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        partial[r][0] = partial[r][1] = HAS_STARTS ? four_bytes(x[r * SPAN].starts + first / steps) : (bytes){0};
    rearrange(rows, lists, partial);
    UNROLLED for (int step = first; step < first + steps; step += STRIDE) {
        UNROLLED for (int s = 0; s < STRIDE; s++)
            UNROLLED for (int i = 0; i < lists; i++) weights[s][i] = codes[i][step + s];
        add_steps(rows, lists, true, weights, x->codes + 4 * step, SPAN * sizeof *x, partial);
    }
    rearrange(rows, lists, partial);
}

INLINE void add_scaled(floats *sum, ints whole, const Run *w, const Inputs *x) {
    *sum = fused(as_floats(whole), w->scale * x->scale, *sum);
    if (!HAS_STARTS) *sum = fused(w->offset, splat(x->sum), *sum);
}

// A narrow sum holds eight steps of 4-bit codes, or four of up to 6 bits, so those take two PIECES. In Q6_K it may wrap
// around on the way.
INLINE void add_run(const int rows, const int vectors, const Run *w, const Inputs *x, floats (*sums)[2]) {
    const ints one = as_factor((ints){0} + 1), sixteen = as_factor((ints){0} + 16);
    bytes partial[ROWS][MOST_VECTORS];
    ints whole[ROWS][2];
    if (IS_SPLIT) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            sum_steps(rows, 2, (const bytes *[]){w[v].codes, w[v].codes + RUN_STEPS}, 0, RUN_STEPS, x, partial);
            UNROLLED for (int r = 0; r < rows; r++) {
                const ints both = widened(partial[r][0], one) + widened(partial[r][1], sixteen);
                add_scaled(sums[r] + v, both, w + v, x + r * SPAN);
            }
            LOAD_AGAIN;
        }
        return;
    }
    UNROLLED for (int piece = 0; piece < PIECES; piece++) {
        const bytes *codes[2] = {w->codes, w[vectors - 1].codes};
        sum_steps(rows, vectors, codes, piece * RUN_STEPS / PIECES, RUN_STEPS / PIECES, x, partial);
        UNROLLED for (int r = 0; r < rows; r++) {
            UNROLLED for (int v = 0; v < vectors; v++) {
                const ints own = widened(partial[r][v], FORMAT == Q6_K ? w[v].factors[piece] : one);
                whole[r][v] = piece ? whole[r][v] + own : own;
                if (piece == PIECES - 1) add_scaled(sums[r] + v, whole[r][v], w + v, x + r * SPAN);
            }
        }
    }
}

// Each asks for one run's share of a later block.
INLINE void prefetch_rest(const Place *at, int index) {
    const int rest = REST_BYTES * STRIP;
    UNROLLED for (int line = 0; line < CEIL_DIV(rest, SHAPE.runs); line += 64)
        __builtin_prefetch(at->rest + 2 * AHEAD + index * rest / SHAPE.runs + line);
}

INLINE void prefetch(const Place *at, int index) {
    const int words = SHAPE.code_words / SHAPE.runs;
    UNROLLED for (int word = 0; word < words; word++)
        UNROLLED for (int line = 0; line < LINE; line += 64)
            __builtin_prefetch(line_of(at, index * words + word) + AHEAD + line);
    prefetch_rest(at, index);
}

INLINE void one_position(const Matmul *p, Place at, int row, floats (*out)[2]) {
    const int runs = SHAPE.runs;
    floats sums[2][1][2] = {0};
    for (size_t first = 0; first < (size_t)p->matrix->columns / RUN; first += runs, advance(&at, 1)) {
        const Inputs *x = (const Inputs *)p->blocks + (first / SPAN * p->count + row) * SPAN + first % SPAN;
        UNROLLED for (int index = 0; index < runs; index++) {
            prefetch(&at, index);
            UNROLLED for (int v = 0; v < 2; v++) {
                Run run;
                decode_run(&at, v, index, &run);
                add_run(1, 1, &run, x + index, sums[v]);
            }
            LOAD_AGAIN;
        }
    }
    out[0][0] = sums[0][0][0], out[0][1] = sums[1][0][0];
}

// Asks for cache lines `first` up to `end` of the codes from `at` on, taking the planes in turn.
INLINE void prefetch_codes(const Place *at, unsigned first, unsigned end) {
    ROLLED for (unsigned line = first; line < end; line++)
        __builtin_prefetch(at->codes + line % OWN_PLANES * at->plane_bytes + line / OWN_PLANES * 64 + AHEAD);
}

INLINE void prefetch_inputs(const Inputs *x, const int count) {
    UNROLLED for (size_t at = 0; at < count * sizeof *x; at += 64) __builtin_prefetch((const char *)x + at);
}

// If it is paced, a later span is asked for a few lines at a time throughout the sums, which then hide the reading.
// That gains nothing with AVX2, nor with a few positions of the short blocks.
INLINE void several_positions(const Matmul *p, Place at, int row, int rows, floats (*out)[2]) {
    const int lines = SPAN / SHAPE.runs * SHAPE.code_words * LINE / 64;
    const bool is_paced = LANES == 16 && (SHAPE.runs > 1 || rows > 2 * ROWS);
    const int pace = is_paced ? CEIL_DIV(lines, SPAN * (1 + CEIL_DIV(rows, ROWS))) : 0;
    const bool are_far = LANES == 16 && (size_t)p->count * p->matrix->columns > MOST_NEAR;
    Run decoded[SPAN][2];
    memset(out, 0, rows * sizeof *out);
    for (int first = 0, all = p->matrix->columns / RUN; first < all; first += SPAN) {
        const int runs = MIN(SPAN, all - first);
        Place next = at;
        advance(&next, runs / SHAPE.runs);
        int asked = 0;
        for (int run = 0; run < runs; run += SHAPE.runs, advance(&at, 1)) {
            UNROLLED for (int index = 0; index < SHAPE.runs; index++) {
                if (is_paced) prefetch_rest(&at, index);
                else prefetch(&at, index);
                prefetch_codes(&next, asked, asked + pace), asked += pace;
                ROLLED for (int v = 0; v < 2; v++) decode_run(&at, v, index, &decoded[run + index][v]);
            }
        }
        const Inputs *x = (const Inputs *)p->blocks + ((size_t)first / SPAN * p->count + row) * SPAN;
        for (int done = 0; done < rows; done += ROWS) {
#define CASE(n)                                                                       \
    if (n <= ROWS && MIN(ROWS, rows - done) == n)                                     \
        ROLLED for (int run = 0; run < runs; run++, asked += pace) { \
            prefetch_codes(&next, asked, MIN(asked + pace, lines));                   \
            if (are_far) prefetch_inputs(x + (done + 2 * ROWS) * SPAN + run * n, n);  \
            add_run(n, 2, decoded[run], x + done * SPAN + run, out + done);           \
        }
            CASE(6) CASE(5) CASE(4) CASE(3) CASE(2) CASE(1)
#undef CASE
        }
    }
}

EXPORT void block_rows(const Matmul *p, int tile, int row, int rows, float (*out)[TILE]) {
    floats sums[MOST_ROWS][2];
    for (int lane = 0; lane < TILE; lane += STRIP) {
        const Place at = first_block(p->matrix, ((size_t)tile * TILE + lane) / STRIP);
        if (rows == 1) one_position(p, at, row, sums);
        else several_positions(p, at, row, rows, sums);
        for (int r = 0; r < rows; r++) memcpy(out[r] + lane, sums[r], sizeof *sums);
    }
}
