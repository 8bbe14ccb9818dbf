// The attention mixer: the projections, head norms and gate around the kernel of attention.c.
#include "decoder.h"

typedef struct {
    Norm query_norm, key_norm;
    Matrix qkv, gate;
    Attention spec;
} Weights;

EXPORT bool mix_by_attention(const Pass *pass, const void *given) {
    const Weights *weights = given;
    const Attention *spec = &weights->spec;
    const int heads = spec->heads + 2 * spec->kv_heads, dim = spec->head_dim;
    project(pass, &weights->qkv, pass->normed, pass->scratch, heads * dim, PLAIN);
    for (int token = 0; weights->query_norm.gain && token < pass->count; token++) {
        for (int head = 0; head < spec->heads + spec->kv_heads; head++) {
            float *x = pass->scratch + ((size_t)token * heads + head) * dim;
            normalise(head < spec->heads ? &weights->query_norm : &weights->key_norm, false, pass->epsilon, dim, x, x);
        }
    }
    if (!attend(pass->pool, &(Attending){spec, pass->rows, pass->row_count, pass->count, pass->scratch, pass->mixed}))
        return false;
    if (weights->gate.data) {
        project(pass, &weights->gate, pass->normed, pass->scratch, spec->heads * dim, SIGMOID);
        for (size_t i = 0; i < (size_t)pass->count * spec->heads * dim; i++) pass->mixed[i] *= pass->scratch[i];
    }
    return true;
}
