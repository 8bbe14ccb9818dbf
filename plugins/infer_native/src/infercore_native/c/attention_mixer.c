// The attention mixer: the projections, head norms and gate around the kernel of attention.c.
#include "decoder.h"

typedef struct {
    Norm query_norm, key_norm;
    Matrix qkv, gate;
    Attention spec;
    int32_t value_norm;
} Weights;

typedef struct {
    const Pass *pass;
    const Weights *weights;
} Mixing;

static void normalise_heads(const void *context, int first, int end) {
    const Pass *pass = ((const Mixing *)context)->pass;
    const Weights *w = ((const Mixing *)context)->weights;
    const int dim = w->spec.head_dim, queries = w->spec.heads, values = queries + new_keys(&w->spec);
    for (int token = first; token < end; token++) {
        float *x = pass->scratch + token * qkv_size(&w->spec);
        for (int head = 0; head < values + new_values(&w->spec); head++, x += dim) {
            const Norm *norm = head < queries ? &w->query_norm : head < values ? &w->key_norm : &(const Norm){0};
            if (head < values ? norm->gain != NULL : w->value_norm) normalise(norm, false, pass->epsilon, dim, x, x);
        }
    }
}

EXPORT bool mix_by_attention(const Pass *pass, const void *given) {
    const Weights *weights = given;
    const Attention *spec = &weights->spec;
    const int dim = spec->head_dim;
    project(pass, &weights->qkv, pass->normed, pass->scratch, qkv_size(spec), PLAIN);
    if (weights->query_norm.gain || weights->value_norm)
        in_parallel(pass->pool, pass->count, FEWEST_POSITIONS, normalise_heads, &(Mixing){pass, weights});
    if (!attend(pass->pool, &(Attending){spec, pass->rows, pass->row_count, pass->count, pass->scratch, pass->mixed}))
        return false;
    if (weights->gate.data) {
        Matmul gate = matmul_of(pass, &weights->gate, pass->normed, pass->mixed, spec->heads * dim);
        gate.activation = SIGMOID, gate.scales_y = true;
        multiply(pass->pool, 1, &gate);
    }
    return true;
}
