// Chooses a position's experts from the router's logits.
#include <math.h>

#include "decoder.h"

static void score(const Ffn *ffn, float *x) {
    float top = -INFINITY, all = 0;
    for (int i = 0; i < ffn->experts; i++) top = MAX(top, x[i]);
    for (int i = 0; i < ffn->experts; i++) all += x[i] = ffn->is_sigmoid ? 1 / (1 + expf(-x[i])) : expf(x[i] - top);
    const float divisor = ffn->is_sigmoid ? 1 + 0 * all : all;  // a NaN must reach the logits, whichever expert has it
    for (int i = 0; i < ffn->experts; i++) x[i] /= divisor;
}

// Returns the index of the greatest that is not yet `taken`, and takes it.
static int take_best(const float *x, bool *taken, int count) {
    int best = -1;
    for (int i = 0; i < count; i++)
        if (!taken[i] && (best < 0 || x[i] > x[best])) best = i;
    taken[best] = true;
    return best;
}

// Takes all the experts of the groups that are not among the best.
static void rule_out_groups(const Ffn *ffn, const float *ranks, bool *taken) {
    const int size = ffn->experts / ffn->groups;
    float merits[ffn->groups];
    bool is_chosen[ffn->groups];
    for (int group = 0; group < ffn->groups; group++) {
        merits[group] = 0, is_chosen[group] = false;
        for (int i = 0; i < MIN(2, size); i++)
            merits[group] += ranks[group * size + take_best(ranks + group * size, taken + group * size, size)];
    }
    for (int i = 0; i < ffn->chosen_groups; i++) take_best(merits, is_chosen, ffn->groups);
    for (int i = 0; i < ffn->experts; i++) taken[i] = !is_chosen[i / size];
}

void route(const Ffn *ffn, float *logits, Choice *choices) {
    float ranks[ffn->experts], kept = 0;
    bool taken[ffn->experts];
    score(ffn, logits);
    for (int i = 0; i < ffn->experts; i++)
        ranks[i] = logits[i] + (ffn->choice_bias.gain ? ffn->choice_bias.gain[i] : 0), taken[i] = false;
    if (ffn->groups > 1) rule_out_groups(ffn, ranks, taken);
    for (int rank = 0; rank < ffn->chosen; rank++) {
        const int expert = take_best(ranks, taken, ffn->experts);
        int place = rank;
        for (; place && choices[place - 1].expert > expert; place--) choices[place] = choices[place - 1];
        choices[place] = (Choice){.expert = expert, .share = logits[expert]};
        kept += logits[expert];
    }
    for (Choice *each = choices; each < choices + ffn->chosen; each++) {
        if (ffn->renormalise) each->share /= kept + 1e-20f;  // every sigmoid may be 0
        each->share *= ffn->scale * (ffn->expert_scales.gain ? ffn->expert_scales.gain[each->expert] : 1);
    }
}
