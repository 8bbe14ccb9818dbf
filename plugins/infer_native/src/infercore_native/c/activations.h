// The functions that a matmul applies to its results.
#pragma once
#include <math.h>

#include "kernels.h"

INLINE Activation of_what_it_gates(Activation gate) { return gate == SWIGLU_OAI ? SWIGLU_OAI_UP : PLAIN; }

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
        for (int i = 0; i < LANES; i++) x[i] *= 0.5f * (1 + erff(x[i] * 0.707106781f));
        return x;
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
