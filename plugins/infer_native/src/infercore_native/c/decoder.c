// One pass through a stage's layers, for any model that a DecoderSpec describes.
#include "decoder.h"

#include <math.h>

typedef struct {
    Norm attention_norm, attention_post_norm, mlp_norm, mlp_post_norm;
    Mixer *mixer;
    const void *mixer_weights;
    Matrix attention_out;
    Ffn ffn;
} Layer;

typedef struct {
    const Layer *layers;
    Norm final_norm;
    Matrix head;
    int32_t layer_count, vocab_size, is_centred;
} Model;

static float mean_of(const float *x, int size, float centre, bool squared) {
    floats sums = {0};
    int i = 0;
    for (; i + LANES <= size; i += LANES)
        sums += squared ? (load(x + i) - centre) * (load(x + i) - centre) : load(x + i);
    float sum = sum_of(sums);
    for (; i < size; i++) sum += squared ? (x[i] - centre) * (x[i] - centre) : x[i];
    return sum / size;
}

void normalise(const Norm *norm, bool is_centred, float epsilon, int size, const float *x, float *y) {
    const float centre = is_centred ? mean_of(x, size, 0, false) : 0;
    const float factor = 1 / sqrtf(mean_of(x, size, centre, true) + epsilon);
    for (int i = 0; i < size; i++) y[i] = (x[i] - centre) * factor * norm->gain[i];
    if (norm->bias) for (int i = 0; i < size; i++) y[i] += norm->bias[i];
}

// Adds a block's result to the stream if there is one, after any norm of its own, and then norms the stream for the
// next.
typedef struct {
    const Pass *pass;
    const Norm *after, *before;
    bool is_centred;
} Joint;

static void join_rows(const void *context, int first, int end) {
    const Joint *joint = context;
    const Pass *pass = joint->pass;
    const int size = pass->hidden_size;
    for (size_t at = (size_t)first * size; at < (size_t)end * size; at += size) {
        float *stream = pass->stream + at, *update = pass->update + at;
        if (joint->after) {
            if (joint->after->gain) normalise(joint->after, joint->is_centred, pass->epsilon, size, update, update);
            for (int i = 0; i < size; i++) stream[i] += update[i];
        }
        if (joint->before->gain)
            normalise(joint->before, joint->is_centred, pass->epsilon, size, stream, pass->normed + at);
    }
}

static void join(const Model *model, const Pass *pass, const Norm *after, const Norm *before) {
    in_parallel(pass->pool, pass->count, BUNDLE, join_rows, &(Joint){pass, after, before, model->is_centred});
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
        if (!layer->mixer(&pass, layer->mixer_weights)) return false;
        if (is_last && model->head.data) {  // the cache is written, and nothing else reads the other positions
            keep_wanted(&pass, pass.stream, pass.hidden_size);
            keep_wanted(&pass, pass.normed, pass.hidden_size);
            keep_wanted(&pass, pass.mixed, layer->attention_out.columns);
            pass.count = pass.wanted_count;
        }
        project(&pass, &layer->attention_out, pass.mixed, pass.update, pass.hidden_size, PLAIN);
        join(model, &pass, &layer->attention_post_norm, &layer->mlp_norm);
        feed_forward(&pass, &layer->ffn);
        join(model, &pass, &layer->mlp_post_norm, is_last ? &model->final_norm : &layer[1].attention_norm);
    }
    if (model->head.data) project(&pass, &model->head, pass.normed, pass.logits, model->vocab_size, PLAIN);
    return true;
}
