// The functions that a matmul applies to its results.
#pragma once
#include <math.h>

#include "kernels.h"

INLINE Activation of_what_it_gates(Activation gate) { return gate == SWIGLU_OAI ? SWIGLU_OAI_UP : PLAIN; }

// The normal distribution's, to within 1e-7, by formula 7.1.26 of Abramowitz and Stegun.
INLINE floats cumulative_normal(floats x) {
    const floats t = 1 / fused(magnitude(x), splat(0.3275911f * 0.707106781f), splat(1));
    const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    floats series = splat(1.061405429f);
    UNROLLED for (int i = 0; i < 4; i++) series = fused(series, t, splat(terms[i]));
    const floats tail = 0.5f * series * t * exponential(-0.5f * x * x);
    return choose(x < 0, tail, 1 - tail);
}

// (1 + tanh u) / 2 is the sigmoid of 2u.
INLINE floats activated(floats x, Activation kind, float cap) {
    switch (kind) {
    case SILU:
        return silu(x);
    case SIGMOID:
        return 1 / (1 + exponential(-x));
    case GELU_TANH:
        return x / (1 + exponential(-1.595769122f * (x + 0.044715f * x * x * x)));
    case GELU:
        return x * cumulative_normal(x);
    case RELU:
        return greater(splat(0), x);
    case SWIGLU_OAI:
        x = clamp(x, -INFINITY, 7);
        return x / (1 + exponential(-1.702f * x));
    case SWIGLU_OAI_UP:
        return clamp(x, -7, 7) + 1;
    case CAPPED:
        return 2 * cap / (1 + exponential(x * (-2 / cap))) - cap;
    default:
        return x;
    }
}
