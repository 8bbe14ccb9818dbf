// The feed-forward network: one MLP, or MoE with perhaps a shared expert.
#include "decoder.h"

// Each of `list` has an MLP's first matrix, its inputs and their count. Their results go to `y`, one after another.
static void run_mlps(const Pass *pass, const Ffn *ffn, int count, Matmul *list, const Matrix *const *outs, float *y) {
    float *inner = pass->scratch;
    for (int i = 0; i < count; inner += (size_t)list[i].count * list[i].width, i++) {
        list[i].y = inner, list[i].width = outs[i]->columns, list[i].blocks = pass->blocks;
        list[i].activation = ffn->activation, list[i].is_gated = ffn->is_gated;
    }
    multiply(pass->pool, count, list);
    for (int i = 0; i < count; y += (size_t)list[i++].count * pass->hidden_size)
        list[i] = (Matmul){outs[i], list[i].y, y, list[i].count, pass->hidden_size, pass->blocks};
    multiply(pass->pool, count, list);
}

static void run_mlp(const Pass *pass, const Ffn *ffn, const Matrix *in, const Matrix *out, float *y) {
    run_mlps(pass, ffn, 1, &(Matmul){in, pass->normed, .count = pass->count}, &out, y);
}

// The experts run in waves, each of as many as the buffers have room for. `results` has the slots of the current one.
typedef struct {
    const Pass *pass;
    const Ffn *ffn;
    float *results, *inputs, *logits;
    Choice *choices;
    int32_t *tokens;  // of each slot
    int first_slot, end_slot;
} Moe;

// The router's input waits in `results`.
static void normalise_inputs(const void *context, int first, int end) {
    const Moe *moe = context;
    const Pass *pass = moe->pass;
    const size_t size = pass->hidden_size;
    for (size_t at = first * size; at < end * size; at += size) {
        normalise(&moe->ffn->router_norm, pass->is_centred, pass->epsilon, size, pass->stream + at, moe->results + at);
        normalise(&moe->ffn->experts_norm, pass->is_centred, pass->epsilon, size, pass->stream + at, moe->inputs + at);
    }
}

static void route_rows(const void *context, int first, int end) {
    const Moe *moe = context;
    const size_t size = moe->pass->hidden_size;
    for (size_t token = first; token < (size_t)end; token++)
        route(moe->ffn, moe->logits + token * moe->ffn->experts, moe->choices + token * moe->ffn->chosen);
    memset(moe->pass->update + first * size, 0, (end - first) * size * sizeof(float));
}

// Gives each choice its slot, and writes where each expert's slots end.
static void sort_choices(const Moe *moe, int *ends) {
    const int chosen = moe->ffn->chosen, count = moe->pass->count * chosen;
    memset(ends, 0, moe->ffn->experts * sizeof *ends);
    for (int i = 0; i < count; i++) ends[moe->choices[i].expert]++;
    for (int expert = 0, start = 0; expert < moe->ffn->experts; expert++) {
        const int size = ends[expert];
        ends[expert] = start, start += size;
    }
    for (int i = 0; i < count; i++) moe->tokens[moe->choices[i].slot = ends[moe->choices[i].expert]++] = i / chosen;
}

INLINE void add_share(float *total, float share, const float *x, size_t size) {
    for (size_t i = 0; i < size; i++) total[i] += share * x[i];
}

static void add_wave(const void *context, int first, int end) {
    const Moe *moe = context;
    const size_t size = moe->pass->hidden_size, chosen = moe->ffn->chosen;
    for (size_t i = first * chosen; i < end * chosen; i++) {
        const Choice *choice = moe->choices + i;
        if (choice->slot < moe->first_slot || choice->slot >= moe->end_slot) continue;
        const float *result = moe->results + (choice->slot - moe->first_slot) * size;
        add_share(moe->pass->update + i / chosen * size, choice->share, result, size);
    }
}

// An expert that no position has chosen does not touch its weights.
static void run_experts(Moe *moe) {
    const Pass *pass = moe->pass;
    const Ffn *ffn = moe->ffn;
    int ends[ffn->experts];
    Matmul list[ffn->experts];
    const Matrix *outs[ffn->experts];
    sort_choices(moe, ends);
    moe->end_slot = ffn->first_held ? ends[ffn->first_held - 1] : 0;
    for (int expert = ffn->first_held; moe->end_slot < ends[ffn->end_held - 1];) {
        int count = 0;
        moe->first_slot = moe->end_slot;
        for (; expert < ffn->end_held && ends[expert] - moe->first_slot <= pass->room; moe->end_slot = ends[expert++]) {
            if (ends[expert] == moe->end_slot) continue;
            const int own = expert - ffn->first_held;
            list[count] = (Matmul){ffn->mlp_in + own, moe->inputs, .count = ends[expert] - moe->end_slot,
                                   .sources = moe->tokens + moe->end_slot};
            outs[count++] = ffn->mlp_out + own;
        }
        run_mlps(pass, ffn, count, list, outs, moe->results);
        in_parallel(pass->pool, pass->count, FEWEST_POSITIONS, add_wave, moe);
    }
}

// Any shared expert's results are in `results`, and the sigmoids of its gate in `logits`.
static void finish_rows(const void *context, int first, int end) {
    const Moe *moe = context;
    const size_t size = moe->pass->hidden_size;
    for (int token = first; token < end; token++) {
        float *total = moe->pass->update + token * size, *shared = moe->results + token * size;
        apply_norm(moe->pass, &moe->ffn->experts_post_norm, total);
        if (!moe->ffn->shared_in.data) continue;
        apply_norm(moe->pass, &moe->ffn->shared_post_norm, shared);
        add_share(total, moe->ffn->shared_gate.data ? moe->logits[token] : 1, shared, size);
    }
}

static bool run_moe(const Pass *pass, const Ffn *ffn) {
    const size_t room = pass->room, size = pass->hidden_size;
    const bool has_norms = ffn->experts_norm.gain;
    Moe moe = {pass, ffn, .results = pass->scratch + room * MAX(ffn->mlp_out->columns, ffn->shared_out.columns)};
    moe.inputs = has_norms ? moe.results + room * size : pass->normed;
    moe.logits = moe.results + (1 + has_norms) * room * size;
    moe.choices = (Choice *)(moe.logits + room * ffn->experts);
    moe.tokens = (int32_t *)(moe.choices + room * ffn->chosen);
    if (has_norms) in_parallel(pass->pool, pass->count, FEWEST_POSITIONS, normalise_inputs, &moe);
    project(pass, &ffn->router, has_norms ? moe.results : pass->normed, moe.logits, ffn->experts, PLAIN);
    in_parallel(pass->pool, pass->count, FEWEST_POSITIONS, route_rows, &moe);
    run_experts(&moe);
    if (ffn->shared_gate.data) project(pass, &ffn->shared_gate, pass->normed, moe.logits, 1, SIGMOID);
    if (ffn->shared_in.data) run_mlp(pass, ffn, &ffn->shared_in, &ffn->shared_out, moe.results);
    if (has_norms) {  // a norm needs the whole sum, so the two parts are exchanged apart
        if (!all_reduce(pass, pass->update) || (ffn->shared_in.data && !all_reduce(pass, moe.results))) return false;
    }
    if (ffn->shared_in.data || has_norms) in_parallel(pass->pool, pass->count, FEWEST_POSITIONS, finish_rows, &moe);
    return has_norms || all_reduce(pass, pass->update);
}

bool feed_forward(const Pass *pass, const Ffn *ffn) {
    if (ffn->experts) return run_moe(pass, ffn);
    run_mlp(pass, ffn, ffn->mlp_in, ffn->mlp_out, pass->update);
    return all_reduce(pass, pass->update);
}
