// What the decoder and each kind of layer know of one another.
#pragma once
#include "kernels.h"

enum { FEWEST_POSITIONS = 2 };  // whose norms or routing are worth another thread's time

// A norm or another vector. One that the model lacks has no gain, as a matrix that it lacks has no data.
typedef struct {
    const float *gain, *bias;
} Norm;

// There is a pair of MLP matrices for each expert from `first_held` up to `end_held`, or one pair.
typedef struct {
    const Matrix *mlp_in, *mlp_out;
    Matrix router, shared_in, shared_out, shared_gate;
    Norm choice_bias, expert_scales, router_norm, experts_norm, experts_post_norm, shared_post_norm;
    int32_t activation, is_gated, experts, chosen, renormalise, is_sigmoid, groups, chosen_groups;
    int32_t first_held, end_held;
    float scale;
} Ffn;

// Tensor parallelism, unless `size` is 0. `parts` has room for each member's numbers, in so many `bits`. `all_gather`
// takes the bytes of one part, and fills in the others'. It returns false if that fails.
typedef struct {
    bool (*all_gather)(int64_t part_bytes);
    char *parts;
    int32_t rank, size, bits;
} Group;

// `stream` is [count, hidden_size], and is changed in place. The buffers after it have room for `room` positions.
typedef struct {
    Pool *pool;
    const Row *rows;
    const int64_t *wanted;
    float *logits, *embedded;   // each token's row of the embedding, for layers that read the token again
    const float *layer_inputs;  // [layer][count][input_size]
    float *stream;
    void *blocks;
    float *normed, *update, *mixed;
    float *scratch;  // for each mixer and feed-forward network to divide as it likes
    int32_t row_count, count, room, wanted_count, hidden_size, is_centred, is_stream_normed;
    float epsilon;
    Group group;
} Pass;

// Reads `normed`, updates the cache, and writes the input of `attention_out` to `mixed`. `weights` is a structure of
// its own kind. Returns false if the memory has run out.
typedef bool Mixer(const Pass *pass, const void *weights);

// Replaces a hidden state for each position by the sum of the group's. Returns false if the exchange fails.
bool all_reduce(const Pass *pass, float *x);

// Reads `normed` and `stream`, and writes `update`. Returns what `all_reduce` does.
bool feed_forward(const Pass *pass, const Ffn *ffn);

// `slot` is its place once all the choices of a pass are sorted by expert.
typedef struct {
    int32_t expert, slot;
    float share;
} Choice;

// Writes a position's choices in the order of the experts, without their slots. It overwrites the logits.
void route(const Ffn *ffn, float *logits, Choice *choices);

// With no gain, it only divides.
void normalise(const Norm *norm, bool is_centred, float epsilon, int size, const float *x, float *y);

// y [count, width] = x times the matrix, for every position of the pass.
INLINE Matmul matmul_of(const Pass *pass, const Matrix *matrix, const float *x, float *y, int width) {
    return (Matmul){matrix, x, y, pass->count, width, pass->blocks};
}

INLINE void project(const Pass *pass, const Matrix *matrix, const float *x, float *y, int width, Activation kind) {
    multiply(pass->pool, 1, &(Matmul){matrix, x, y, pass->count, width, pass->blocks, kind});
}

// Applies one of the model's norms to a position's hidden state in place, if the model has that norm.
INLINE void apply_norm(const Pass *pass, const Norm *norm, float *x) {
    if (norm->gain) normalise(norm, pass->is_centred, pass->epsilon, pass->hidden_size, x, x);
}
