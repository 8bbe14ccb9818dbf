// What the decoder and each kind of layer know of one another.
#pragma once
#include "kernels.h"

// A norm that the model lacks has no gain, as a matrix that it lacks has no data.
typedef struct {
    const float *gain, *bias;
} Norm;

// There is a pair of MLP matrices for each expert, or one pair.
typedef struct {
    const Matrix *mlp_in, *mlp_out;
    Matrix router, shared_in, shared_out, shared_gate;
    int32_t activation, is_gated, experts, chosen, renormalise;
} Ffn;

// `stream` is [count, hidden_size], and is changed in place. The buffers after it have room for `count` positions.
typedef struct {
    Pool *pool;
    const Row *rows;
    const int64_t *wanted;
    float *logits, *stream;
    Block *blocks;
    float *normed, *update, *mixed;
    float *scratch;  // for each mixer and feed-forward network to divide as it likes
    int32_t row_count, count, wanted_count, hidden_size;
    float epsilon;
} Pass;

// Reads `normed`, updates the cache, and writes the input of `attention_out` to `mixed`. `weights` is a structure of
// its own kind. Returns false if the memory has run out.
typedef bool Mixer(const Pass *pass, const void *weights);

// Reads `normed`, and writes `update`.
void feed_forward(const Pass *pass, const Ffn *ffn);

void normalise(const Norm *norm, bool is_centred, float epsilon, int size, const float *x, float *y);

// y [count, width] = activation(x times the matrix), for every position of the pass.
INLINE void project(const Pass *pass, const Matrix *matrix, const float *x, float *y, int width, Activation kind) {
    multiply(pass->pool, (Matmul){matrix, x, y, pass->count, width, pass->blocks, kind, false});
}
