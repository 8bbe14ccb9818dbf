// One pass through a stage's layers, for any model that a DecoderSpec describes.
#include "decoder.h"

#include <math.h>

typedef struct {
    Norm attention_norm, attention_post_norm, mlp_norm, mlp_post_norm;
    Mixer *mixer;
    const void *mixer_weights;
    Matrix attention_out;
    Ffn ffn;
    Matrix input_projection, input_gate, input_out;
    Norm input_norm, input_post_norm, layer_scale;
} Layer;

typedef struct {
    const Layer *layers;
    Norm final_norm;
    Matrix head;
    int32_t layer_count, vocab_size;
    int32_t last_writer;  // the last layer that writes to the cache
    float logit_cap;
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
    if (norm->gain) for (int i = 0; i < size; i++) y[i] = (x[i] - centre) * factor * norm->gain[i];
    else for (int i = 0; i < size; i++) y[i] = (x[i] - centre) * factor;
    if (norm->bias) for (int i = 0; i < size; i++) y[i] += norm->bias[i];
}

// Adds a block's result to the stream if there is one, after any norm of its own. Then it applies any `scale`, and
// norms the stream for the next block.
typedef struct {
    const Pass *pass;
    const Norm *after, *before;
    const float *scale;
} Joint;

static void join_rows(const void *context, int first, int end) {
    const Joint *joint = context;
    const Pass *pass = joint->pass;
    const int size = pass->hidden_size;
    const float scale = joint->scale ? *joint->scale : 1;
    for (size_t at = (size_t)first * size; at < (size_t)end * size; at += size) {
        float *stream = pass->stream + at, *update = pass->update + at;
        if (joint->after) {
            apply_norm(pass, joint->after, update);
            for (int i = 0; i < size; i++) stream[i] = (stream[i] + update[i]) * scale;
        }
        if (!joint->before || !joint->before->gain) continue;
        normalise(joint->before, pass->is_centred, pass->epsilon, size, stream, pass->normed + at);
        if (pass->is_stream_normed) memcpy(stream, pass->normed + at, size * sizeof *stream);
    }
}

static void join(const Pass *pass, const Norm *after, const Norm *before, const float *scale) {
    in_parallel(pass->pool, pass->count, FEWEST_POSITIONS, join_rows, &(Joint){pass, after, before, scale});
}

// `inputs` has a row for each position that the pass began with, of which it may have `kept` fewer.
typedef struct {
    const Pass *pass;
    const Layer *layer;
    const float *inputs;
    const int64_t *kept;
} Rereading;

static void add_own_inputs(const void *context, int first, int end) {
    const Rereading *at = context;
    const size_t size = at->layer->input_out.columns;
    for (int token = first; token < end; token++) {
        float *x = at->pass->scratch + token * size;
        const float *own = at->inputs + (at->kept ? at->kept[token] : token) * size;
        normalise(&at->layer->input_norm, at->pass->is_centred, at->pass->epsilon, size, x, x);
        for (size_t i = 0; i < size; i++) x[i] += own[i];
    }
}

// Writes `update`.
static void read_token_again(const Pass *pass, const Layer *layer, const float *inputs, const int64_t *kept) {
    const size_t size = layer->input_out.columns;
    project(pass, &layer->input_projection, pass->embedded, pass->scratch, size, PLAIN);
    in_parallel(pass->pool, pass->count, FEWEST_POSITIONS, add_own_inputs, &(Rereading){pass, layer, inputs, kept});
    Matmul gate = matmul_of(pass, &layer->input_gate, pass->stream, pass->scratch, size);
    gate.activation = layer->ffn.activation, gate.scales_y = true;
    multiply(pass->pool, 1, &gate);
    project(pass, &layer->input_out, pass->scratch, pass->update, pass->hidden_size, PLAIN);
}

static void keep_wanted(const Pass *pass, float *rows, size_t width) {
    for (int i = 0; rows && i < pass->wanted_count; i++)
        memmove(rows + i * width, rows + pass->wanted[i] * width, width * sizeof *rows);
}

// Leaves the pass only its wanted positions, and writes to `rows` one for each run of them.
static void narrow(Pass *pass, int mixed_size, Row *rows) {
    keep_wanted(pass, pass->stream, pass->hidden_size);
    keep_wanted(pass, pass->normed, pass->hidden_size);
    keep_wanted(pass, pass->embedded, pass->hidden_size);
    keep_wanted(pass, pass->mixed, mixed_size);
    const Row *row = pass->rows;
    int count = 0;
    for (int i = 0, before = 0; i < pass->wanted_count; i++) {
        while (pass->wanted[i] >= before + row->length) before += row++->length;
        if (i == 0 || pass->wanted[i] == before || pass->wanted[i] != pass->wanted[i - 1] + 1) {
            rows[count] = *row;
            rows[count].start += pass->wanted[i] - before, rows[count++].length = 0;
        }
        rows[count - 1].length++;
    }
    pass->rows = rows, pass->row_count = count, pass->count = pass->wanted_count;
}

// Returns false if the memory has run out, or an exchange has failed. A model that pools has no LM head, and leaves
// its results in `normed`.
EXPORT bool run_pass(const Model *model, const Pass *given) {
    Pass pass = *given;
    const bool narrows = model->final_norm.gain && pass.wanted_count < pass.count;
    Row wanted_rows[1 + narrows * pass.wanted_count];
    join(&pass, NULL, &model->layers->attention_norm, NULL);
    for (int index = 0; index < model->layer_count; index++) {
        const Layer *layer = model->layers + index;
        const Norm *last = &layer->mlp_post_norm;
        if (!layer->mixer(&pass, layer->mixer_weights)) return false;
        if (narrows && index == model->last_writer) {  // the cache is written, and nothing else reads other positions
            if (!pass.wanted_count) return true;
            narrow(&pass, layer->attention_out.columns, wanted_rows);
        }
        project(&pass, &layer->attention_out, pass.mixed, pass.update, pass.hidden_size, PLAIN);
        if (!all_reduce(&pass, pass.update)) return false;
        join(&pass, &layer->attention_post_norm, &layer->mlp_norm, NULL);
        if (!feed_forward(&pass, &layer->ffn)) return false;
        if (layer->input_out.data) {
            const float *inputs = pass.layer_inputs + (size_t)index * given->count * layer->input_out.columns;
            join(&pass, last, NULL, NULL);
            read_token_again(&pass, layer, inputs, pass.count < given->count ? pass.wanted : NULL);
            last = &layer->input_post_norm;
        }
        const Norm *next = index + 1 == model->layer_count ? &model->final_norm : &layer[1].attention_norm;
        join(&pass, last, next, layer->layer_scale.gain);
    }
    if (model->head.data) {
        Matmul head = matmul_of(&pass, &model->head, pass.normed, pass.logits, model->vocab_size);
        head.activation = model->logit_cap ? CAPPED : PLAIN, head.cap = model->logit_cap;
        multiply(pass.pool, 1, &head);
    }
    return true;
}
