// The feed-forward network: one MLP, or MoE with perhaps a shared expert.
#include <math.h>

#include "decoder.h"

static void mlp(const Pass *pass, const Ffn *ffn, const Matrix *in, const Matrix *out, const float *x, float *inner,
                float *y) {
    multiply(pass->pool, (Matmul){in, x, inner, pass->count, out->columns, pass->blocks, ffn->activation, ffn->is_gated});
    project(pass, out, inner, y, pass->hidden_size, PLAIN);
}

// Turns the router's logits into each chosen expert's share, and -1 for the others.
static void route(const Ffn *ffn, float *shares) {
    float logits[ffn->experts], top = -INFINITY, all = 0, kept = 0;
    for (int i = 0; i < ffn->experts; i++) top = MAX(top, shares[i]);
    for (int i = 0; i < ffn->experts; i++) logits[i] = shares[i] - top, all += expf(logits[i]), shares[i] = -1;
    for (int rank = 0; rank < ffn->chosen; rank++) {
        int best = -1;
        for (int i = 0; i < ffn->experts; i++)
            if (shares[i] < 0 && (best < 0 || logits[i] > logits[best])) best = i;
        kept += shares[best] = expf(logits[best]);
    }
    for (int i = 0; i < ffn->experts; i++)
        if (!(shares[i] < 0)) shares[i] /= ffn->renormalise ? kept : all;
}

INLINE void add_share(float *total, float share, const float *x, size_t size) {
    for (size_t i = 0; i < size; i++) total[i] += share * x[i];
}

// An expert that no position has chosen does not touch its weights.
static void moe(const Pass *pass, const Ffn *ffn) {
    const size_t size = pass->hidden_size, count = pass->count;
    float *dealt = pass->scratch, *inner = dealt + count * size;
    float *shares = inner + count * MAX(ffn->mlp_out->columns, ffn->shared_out.columns);
    project(pass, &ffn->router, pass->normed, shares, ffn->experts, PLAIN);
    for (int token = 0; token < pass->count; token++) route(ffn, shares + token * ffn->experts);
    memset(pass->update, 0, count * size * sizeof(float));
    for (int expert = 0; expert < ffn->experts; expert++) {
        Pass own = *pass;
        int tokens[pass->count + 1];
        own.count = 0;
        for (int token = 0; token < pass->count; token++)
            if (!(shares[token * ffn->experts + expert] < 0)) tokens[own.count++] = token;
        for (int i = 0; i < own.count; i++)
            memcpy(dealt + i * size, pass->normed + tokens[i] * size, size * sizeof(float));
        mlp(&own, ffn, ffn->mlp_in + expert, ffn->mlp_out + expert, dealt, inner, dealt);
        for (int i = 0; i < own.count; i++)
            add_share(pass->update + tokens[i] * size, shares[tokens[i] * ffn->experts + expert], dealt + i * size, size);
    }
    if (!ffn->shared_in.data) return;
    project(pass, &ffn->shared_gate, pass->normed, shares, 1, SIGMOID);
    mlp(pass, ffn, &ffn->shared_in, &ffn->shared_out, pass->normed, inner, dealt);
    for (size_t i = 0; i < count; i++) add_share(pass->update + i * size, shares[i], dealt + i * size, size);
}

void feed_forward(const Pass *pass, const Ffn *ffn) {
    if (ffn->experts) moe(pass, ffn);
    else mlp(pass, ffn, ffn->mlp_in, ffn->mlp_out, pass->normed, pass->scratch, pass->update);
}
