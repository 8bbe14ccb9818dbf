// The latent attention mixer. Queries go into the latent's space and results come out of it, so no key is expanded.
#include "decoder.h"

// In `key_up` and `value_up`, each head's rows are padded to whole tiles.
typedef struct {
    Norm query_norm, key_norm;
    Matrix qkv, query_up, key_up, value_up;
    Attention spec;
    int32_t query_rank, nope_dim, value_dim;
    float epsilon;
} Weights;

// Multiplies each head's part of x by its own rows. A head's parts begin `x_step` and `y_step` after those of the last.
static void multiply_heads(const Pass *pass, int heads, Matmul first, int x_step, int y_step) {
    Matmul list[heads];
    for (int head = 0; head < heads; head++) {
        list[head] = first;
        list[head].x += head * x_step, list[head].y += head * y_step;
        list[head].first_tile = head * CEIL_DIV(first.width, TILE);
    }
    multiply(pass->pool, heads, list);
}

// Where each position's `projected` inputs and its `queries` are, and where attention reads them
typedef struct {
    const Weights *weights;
    float *projected, *queries, *absorbed;
    size_t width, query_stride;
} Plan;

static void normalise_queries(const void *context, int first, int end) {
    const Plan *plan = context;
    const Weights *w = plan->weights;
    for (float *x = plan->projected + first * plan->width; x < plan->projected + end * plan->width; x += plan->width)
        normalise(&w->query_norm, false, w->epsilon, w->query_rank, x, x);
}

// Copies the parts that RoPE turns, and the normalised latent.
static void gather_heads(const void *context, int first, int end) {
    const Plan *plan = context;
    const Weights *w = plan->weights;
    const int heads = w->spec.heads, key_size = w->spec.head_dim, rank = w->spec.value_dim, rope_dim = key_size - rank;
    for (size_t token = first; token < (size_t)end; token++) {
        const float *query = plan->queries + token * plan->query_stride;
        const float *key = plan->projected + (token + 1) * plan->width - key_size;
        float *to = plan->absorbed + token * qkv_size(&w->spec);
        for (int head = 0; head < heads; head++)
            memcpy(to + head * key_size, query + head * (rope_dim + w->nope_dim), rope_dim * sizeof *to);
        memcpy(to + heads * key_size, key, rope_dim * sizeof *to);
        normalise(&w->key_norm, false, w->epsilon, rank, key + rope_dim, to + heads * key_size + rope_dim);
    }
}

EXPORT bool mix_by_latent_attention(const Pass *pass, const void *given) {
    const Weights *w = given;
    const Attention *spec = &w->spec;
    const int heads = spec->heads, key_size = spec->head_dim, rank = spec->value_dim, rope_dim = key_size - rank;
    const int query_dim = rope_dim + w->nope_dim, query_size = heads * query_dim;
    const int width = (w->query_rank ?: query_size) + key_size, query_stride = w->query_rank ? query_size : width;
    const size_t count = pass->count;
    float *absorbed = pass->scratch, *attended = absorbed + count * qkv_size(spec);
    float *projected = attended + count * heads * rank, *queries = projected + (w->query_rank ? count * width : 0);
    const Plan plan = {w, projected, queries, absorbed, width, query_stride};

    project(pass, &w->qkv, pass->normed, projected, width, PLAIN);
    if (w->query_rank) {
        in_parallel(pass->pool, count, FEWEST_POSITIONS, normalise_queries, &plan);
        Matmul up = matmul_of(pass, &w->query_up, projected, queries, query_size);
        up.x_stride = width;
        multiply(pass->pool, 1, &up);
    }
    in_parallel(pass->pool, count, FEWEST_POSITIONS, gather_heads, &plan);
    Matmul in = matmul_of(pass, &w->key_up, queries + rope_dim, absorbed + rope_dim, rank);
    in.x_stride = query_stride, in.y_stride = qkv_size(spec);
    multiply_heads(pass, heads, in, query_dim, key_size);

    if (!attend(pass->pool, &(Attending){spec, pass->rows, pass->row_count, count, absorbed, attended})) return false;

    Matmul out = matmul_of(pass, &w->value_up, attended, pass->mixed, w->value_dim);
    out.x_stride = heads * rank, out.y_stride = heads * w->value_dim;
    multiply_heads(pass, heads, out, rank, w->value_dim);
    return true;
}
