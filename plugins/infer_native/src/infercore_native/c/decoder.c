// One pass through a stage's layers, for any model that a DecoderSpec describes.
#include <math.h>
#include <stdlib.h>

#include "kernels.h"

// A norm that the model lacks has no gain. There is a pair of MLP matrices for each expert, or one pair.
typedef struct {
    Norm attention_norm, query_norm, key_norm, attention_post_norm, mlp_norm, mlp_post_norm;
    Matrix qkv, attention_out, router;
    const Matrix *mlp_in, *mlp_out;
    const Attention *attention;
} Layer;

typedef struct {
    Pool *pool;
    const Layer *layers;
    Norm final_norm;
    Matrix head;
    int32_t layer_count, hidden_size, mlp_size, vocab_size, activation, is_gated, is_centred, experts, chosen,
        renormalise;
    float epsilon;
} Model;

// `stream` is [count, hidden_size], and is changed in place. The buffers after `blocks` have `count` rows of room each.
typedef struct {
    const Row *rows;
    const int64_t *wanted;
    float *stream, *logits;
    Block *blocks;
    float *normed, *update, *projected, *attended, *shares, *dealt;
    int32_t row_count, count, wanted_count;
} Pass;

static float mean_of(const float *x, int size, float centre, bool squared) {
    floats sums = {0};
    int i = 0;
    for (; i + LANES <= size; i += LANES)
        sums += squared ? (load(x + i) - centre) * (load(x + i) - centre) : load(x + i);
    float sum = sum_of(sums);
    for (; i < size; i++) sum += squared ? (x[i] - centre) * (x[i] - centre) : x[i];
    return sum / size;
}

static void normalise(const Norm *norm, bool is_centred, float epsilon, int size, const float *x, float *y) {
    const float centre = is_centred ? mean_of(x, size, 0, false) : 0;
    const float factor = 1 / sqrtf(mean_of(x, size, centre, true) + epsilon);
    for (int i = 0; i < size; i++) y[i] = (x[i] - centre) * factor * norm->gain[i];
    if (norm->bias) for (int i = 0; i < size; i++) y[i] += norm->bias[i];
}

// Adds a block's result to the stream if there is one, after any norm of its own, and then norms the stream for the
// next.
typedef struct {
    const Model *model;
    const Pass *pass;
    const Norm *after, *before;
} Joint;

static void join_rows(const void *context, int first, int end) {
    const Joint *joint = context;
    const Model *model = joint->model;
    const int size = model->hidden_size;
    for (size_t at = (size_t)first * size; at < (size_t)end * size; at += size) {
        float *stream = joint->pass->stream + at, *update = joint->pass->update + at;
        if (joint->after) {
            if (joint->after->gain) normalise(joint->after, model->is_centred, model->epsilon, size, update, update);
            for (int i = 0; i < size; i++) stream[i] += update[i];
        }
        if (joint->before->gain)
            normalise(joint->before, model->is_centred, model->epsilon, size, stream, joint->pass->normed + at);
    }
}

static void join(const Model *model, const Pass *pass, const Norm *after, const Norm *before) {
    in_parallel(model->pool, pass->count, BUNDLE, join_rows, &(Joint){model, pass, after, before});
}

static void project(const Model *model, const Pass *pass, const Matrix *matrix, const float *x, float *y, int width) {
    multiply(model->pool, (Product){matrix, x, y, pass->count, width, pass->blocks, PLAIN, false});
}

static bool attention_block(const Model *model, const Pass *pass, int index) {
    const Layer *layer = model->layers + index;
    const Attention *spec = layer->attention;
    const int heads = spec->heads + 2 * spec->kv_heads;
    project(model, pass, &layer->qkv, pass->normed, pass->projected, heads * spec->head_dim);
    for (int token = 0; layer->query_norm.gain && token < pass->count; token++) {
        for (int head = 0; head < spec->heads + spec->kv_heads; head++) {
            float *x = pass->projected + ((size_t)token * heads + head) * spec->head_dim;
            normalise(head < spec->heads ? &layer->query_norm : &layer->key_norm, false, model->epsilon, spec->head_dim,
                      x, x);
        }
    }
    return attend(model->pool,
                  &(Attending){spec, pass->rows, pass->row_count, pass->count, index, pass->projected, pass->attended});
}

static void mlp(const Model *model, const Pass *pass, const Layer *layer, int expert, const float *x, float *y) {
    multiply(model->pool, (Product){layer->mlp_in + expert, x, pass->projected, pass->count, model->mlp_size,
                                    pass->blocks, model->activation, model->is_gated});
    project(model, pass, layer->mlp_out + expert, pass->projected, y, model->hidden_size);
}

// Turns the router's logits into each chosen expert's share, and -1 for the others.
static void route(const Model *model, float *shares) {
    float logits[model->experts], top = -INFINITY, all = 0, kept = 0;
    for (int i = 0; i < model->experts; i++) top = MAX(top, shares[i]);
    for (int i = 0; i < model->experts; i++) logits[i] = shares[i] - top, all += expf(logits[i]), shares[i] = -1;
    for (int turn = 0; turn < model->chosen; turn++) {
        int best = -1;
        for (int i = 0; i < model->experts; i++)
            if (shares[i] < 0 && (best < 0 || logits[i] > logits[best])) best = i;
        kept += shares[best] = expf(logits[best]);
    }
    for (int i = 0; i < model->experts; i++)
        if (!(shares[i] < 0)) shares[i] /= model->renormalise ? kept : all;
}

// An expert that no position has chosen does not touch its weights.
static void experts(const Model *model, const Pass *pass, const Layer *layer) {
    const size_t size = model->hidden_size;
    project(model, pass, &layer->router, pass->normed, pass->shares, model->experts);
    for (int token = 0; token < pass->count; token++) route(model, pass->shares + token * model->experts);
    memset(pass->update, 0, pass->count * size * sizeof(float));
    for (int expert = 0; expert < model->experts; expert++) {
        Pass own = *pass;
        int tokens[pass->count + 1];
        own.count = 0;
        for (int token = 0; token < pass->count; token++)
            if (!(pass->shares[token * model->experts + expert] < 0)) tokens[own.count++] = token;
        for (int i = 0; i < own.count; i++)
            memcpy(pass->dealt + i * size, pass->normed + tokens[i] * size, size * sizeof(float));
        mlp(model, &own, layer, expert, pass->dealt, pass->dealt);
        for (int i = 0; i < own.count; i++) {
            const float share = pass->shares[tokens[i] * model->experts + expert];
            for (size_t j = 0; j < size; j++) pass->update[tokens[i] * size + j] += share * pass->dealt[i * size + j];
        }
    }
}

static void keep_wanted(const Pass *pass, float *rows, size_t width) {
    for (int i = 0; i < pass->wanted_count; i++)
        memmove(rows + i * width, rows + pass->wanted[i] * width, width * sizeof *rows);
}

// Returns false if the memory has run out.
EXPORT bool run_pass(const Model *model, const Pass *given) {
    Pass pass = *given;
    join(model, &pass, NULL, &model->layers->attention_norm);
    for (int index = 0; index < model->layer_count; index++) {
        const Layer *layer = model->layers + index;
        const bool is_last = index + 1 == model->layer_count;
        if (!attention_block(model, &pass, index)) return false;
        if (is_last && model->head.data) {  // the cache is written, and nothing else reads the other positions
            keep_wanted(&pass, pass.stream, model->hidden_size);
            keep_wanted(&pass, pass.normed, model->hidden_size);
            keep_wanted(&pass, pass.attended, layer->attention_out.columns);
            pass.count = pass.wanted_count;
        }
        project(model, &pass, &layer->attention_out, pass.attended, pass.update, model->hidden_size);
        join(model, &pass, &layer->attention_post_norm, &layer->mlp_norm);
        if (model->experts) experts(model, &pass, layer);
        else mlp(model, &pass, layer, 0, pass.normed, pass.update);
        join(model, &pass, &layer->mlp_post_norm, is_last ? &model->final_norm : &layer[1].attention_norm);
    }
    if (model->head.data) project(model, &pass, &model->head, pass.normed, pass.logits, model->vocab_size);
    return true;
}
