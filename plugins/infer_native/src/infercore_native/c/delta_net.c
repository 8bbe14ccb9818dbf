// The Gated DeltaNet mixer: a causal convolution, and then the gated delta rule.
//
// The columns of a head's state do not affect one another. So a strip of them stays in the first-level cache while a
// row's whole chunk goes through it, with one sweep a position. A state crosses the memory bus once a step, in prefill
// as in decoding, and both do the same arithmetic.
#include <math.h>

#include "decoder.h"

enum {
    STRIP = 32,  // the same for every instruction set, since a state may be saved on one and read on another
    VECTORS = STRIP / LANES,
};

// A sequence's state is [value head][strip][key_dim][STRIP], and then the last inputs, [conv_size - 1][channel].
typedef struct {
    Norm conv;  // [conv_size][channel]
    Norm decay_log, decay_bias, state_norm;
    Matrix qkv, gate, rates;
    int64_t cache_offset;
    int32_t key_heads, value_heads, key_dim, value_dim, conv_size, is_tiled;
} Weights;

typedef struct {
    const Pass *pass;
    const Weights *weights;
    float *qkv, *gate;
    float *queries, *keys, *values;  // after the convolution, each [head][position][padded size]
    float *rates;                    // [position][2][value head], which become the write strength and the decay
    int channels, key_room, value_room;
} Plan;

INLINE int padded(int size) { return CEIL_DIV(size, STRIP) * STRIP; }

// Where a head's state begins, in bytes. The last inputs begin where one more head would.
INLINE size_t state_offset(const Plan *plan, int head) {
    return plan->weights->cache_offset + (size_t)head * plan->weights->key_dim * plan->value_room * sizeof(float);
}

// The convolution's input at one of a row's positions, or before them. Null stands for zeros.
INLINE const float *input_at(const Plan *plan, const Row *row, int first_token, int index) {
    if (index >= 0) return plan->qkv + (size_t)(first_token + index) * plan->channels;
    if (!row->state_before) return NULL;
    const float *last = (const float *)(row->state_before + state_offset(plan, plan->weights->value_heads));
    return last + (size_t)(plan->weights->conv_size - 1 + index) * plan->channels;
}

// Writes the SiLU of `size` channels' convolution, padded with zeros, and returns the sum of its squares.
static float convolve(const Plan *plan, const float *const *inputs, int channel, int size, float *to) {
    const Norm *conv = &plan->weights->conv;
    floats squares = {0};
    for (int i = 0; i < padded(size); i += LANES) {
        floats sum = conv->bias ? load_some(conv->bias + channel + i, size - i) : splat(0);
        for (int tap = 0; tap < plan->weights->conv_size; tap++) {
            floats x = inputs[tap] ? load_some(inputs[tap] + channel + i, size - i) : splat(0);
            sum = fused(load_some(conv->gain + (size_t)tap * plan->channels + channel + i, size - i), x, sum);
        }
        store(to + i, sum = silu(sum));
        squares = fused(sum, sum, squares);
    }
    return sum_of(squares);
}

static void prepare_head(const Plan *plan, const float *const *inputs, int token, int head) {
    const Weights *w = plan->weights;
    const size_t count = plan->pass->count;
    if (head < 2 * w->key_heads) {
        float *to = plan->queries + (head * count + token) * plan->key_room;
        float factor = 1 / sqrtf(convolve(plan, inputs, head * w->key_dim, w->key_dim, to) + 1e-6f);
        if (head < w->key_heads) factor /= sqrtf(w->key_dim);
        for (int i = 0; i < plan->key_room; i += LANES) store(to + i, load(to + i) * factor);
        return;
    }
    head -= 2 * w->key_heads;
    const int channel = 2 * w->key_heads * w->key_dim + head * w->value_dim;
    convolve(plan, inputs, channel, w->value_dim, plan->values + (head * count + token) * plan->value_room);
    float *strength = plan->rates + (size_t)token * 2 * w->value_heads + head, *decay = strength + w->value_heads;
    const float time = *decay + w->decay_bias.gain[head], softplus = time > 20 ? time : log1pf(expf(time));
    *strength = 1 / (1 + expf(-*strength));
    *decay = expf(-expf(w->decay_log.gain[head]) * softplus);
}

// An index is one query, key or value head at one position.
static void prepare_heads(const void *context, int first, int end) {
    const Plan *plan = context;
    const int heads = 2 * plan->weights->key_heads + plan->weights->value_heads, taps = plan->weights->conv_size;
    const Row *row = plan->pass->rows;
    for (int index = first, before = 0; index < end; index++) {
        const int token = index / heads;
        while (token >= before + row->length) before += row++->length;
        const float *inputs[taps];
        for (int tap = 0; tap < taps; tap++) inputs[tap] = input_at(plan, row, before, token - before + tap + 1 - taps);
        prepare_head(plan, inputs, token, index % heads);
    }
}

// Takes a strip through a row's positions. Each one's values are replaced by its results.
static __attribute__((noinline)) void scan_strip(const Plan *plan, const Row *row, int token, int head, int column) {
    const Weights *w = plan->weights;
    const size_t count = plan->pass->count, dim = w->key_dim, offset = state_offset(plan, head) + 4 * column * dim;
    const size_t key_head = w->is_tiled ? head % w->key_heads : head / (w->value_heads / w->key_heads);
    const size_t at = (key_head * count + token) * plan->key_room;
    const float *query = plan->queries + at, *key = plan->keys + at;
    const float *rates = plan->rates + (size_t)token * 2 * w->value_heads + head;
    float *value = plan->values + (head * count + token) * plan->value_room + column;
    float *to = (float *)(row->state_after + offset);
    const float *from = row->state_before ? (const float *)(row->state_before + offset) : memset(to, 0, 4 * dim * STRIP);
    floats recalled[VECTORS] = {0};  // the next key times the state
    for (size_t i = 0; i < dim; i++)
        UNROLLED for (int v = 0; v < VECTORS; v++)
            recalled[v] = fused(splat(key[i]), load(from + i * STRIP + v * LANES), recalled[v]);
    for (int left = row->length - 1; left >= 0; left--) {
        const floats strength = splat(rates[0]), decay = splat(rates[w->value_heads]);
        const float *next_key = left ? key + plan->key_room : key;
        floats change[VECTORS], result[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            change[v] = strength * (load(value + v * LANES) - decay * recalled[v]);
            result[v] = recalled[v] = splat(0);
        }
        for (size_t i = 0; i < dim; i++) {
            UNROLLED for (int line = 0; line < STRIP; line += 16)
                __builtin_prefetch(from + (dim + i) * STRIP + line, 0, 2);  // the next strip
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                const floats cell = fused(splat(key[i]), change[v], decay * load(from + i * STRIP + v * LANES));
                result[v] = fused(splat(query[i]), cell, result[v]);
                recalled[v] = fused(splat(next_key[i]), cell, recalled[v]);
                store(to + i * STRIP + v * LANES, cell);
            }
        }
        UNROLLED for (int v = 0; v < VECTORS; v++) store(value + v * LANES, result[v]);
        from = to, key = next_key, query += plan->key_room, value += plan->value_room, rates += 2 * w->value_heads;
    }
}

static void scan_head(const Plan *plan, const Row *row, int first_token, int head) {
    const Weights *w = plan->weights;
    // A state that is no longer written decays through the denormals, on which some CPUs are a hundred times slower.
    const uint64_t mode = flush_denormals();
    for (int column = 0; column < w->value_dim; column += STRIP) scan_strip(plan, row, first_token, head, column);
    restore_denormals(mode);
    for (size_t token = first_token; token < (size_t)first_token + row->length; token++) {
        const size_t at = (token * w->value_heads + head) * w->value_dim;
        const float *result = plan->values + ((size_t)head * plan->pass->count + token) * plan->value_room;
        normalise(&w->state_norm, false, plan->pass->epsilon, w->value_dim, result, plan->pass->mixed + at);
        for (int i = 0; i < w->value_dim; i++) plan->pass->mixed[at + i] *= plan->gate[at + i];
    }
}

static void keep_last_inputs(const Plan *plan, const Row *row, int first_token) {
    float *to = (float *)(row->state_after + state_offset(plan, plan->weights->value_heads));
    for (int index = row->length + 1 - plan->weights->conv_size; index < row->length; index++, to += plan->channels) {
        const float *from = input_at(plan, row, first_token, index);
        if (from) memcpy(to, from, plan->channels * sizeof *to);
        else memset(to, 0, plan->channels * sizeof *to);
    }
}

// A row has an index for each value head, and one for the convolution's inputs.
static void advance_states(const void *context, int first, int end) {
    const Plan *plan = context;
    const int heads = plan->weights->value_heads;
    const Row *row = plan->pass->rows;
    for (int index = first, token = 0; index < end; index++) {
        while (row < plan->pass->rows + index / (heads + 1)) token += row++->length;
        if (index % (heads + 1) == heads) keep_last_inputs(plan, row, token);
        else scan_head(plan, row, token, index % (heads + 1));
    }
}

EXPORT bool mix_by_delta_net(const Pass *pass, const void *given) {
    const Weights *w = given;
    const size_t count = pass->count;
    const int outputs = w->value_heads * w->value_dim, channels = 2 * w->key_heads * w->key_dim + outputs;
    Plan plan = {pass, w, .channels = channels, .key_room = padded(w->key_dim), .value_room = padded(w->value_dim)};
    plan.queries = pass->scratch;
    plan.keys = plan.queries + count * w->key_heads * plan.key_room;
    plan.values = plan.keys + count * w->key_heads * plan.key_room;
    plan.qkv = plan.values + count * w->value_heads * plan.value_room;
    plan.gate = plan.qkv + count * channels;
    plan.rates = plan.gate + count * outputs;
    project(pass, &w->qkv, pass->normed, plan.qkv, channels, PLAIN);
    project(pass, &w->gate, pass->normed, plan.gate, outputs, SILU);
    project(pass, &w->rates, pass->normed, plan.rates, 2 * w->value_heads, PLAIN);
    in_parallel(pass->pool, count * (2 * w->key_heads + w->value_heads), 8, prepare_heads, &plan);
    in_parallel(pass->pool, pass->row_count * (w->value_heads + 1), 1, advance_states, &plan);
    return true;
}
