// A Hadamard transform of two vectors changes nothing of their product. It spreads a few huge channels over the others,
// which would else round to nearly nothing.
#pragma once
#include <math.h>

#include "vectors.h"

// All its passes are alike, and so become vector code.
INLINE void spread(float *x, int count) {
    const int size = count & -count;
    float other[size];
    for (float *part = x; part < x + count; part += size) {
        for (int bit = 1; bit < size; bit *= 2) {
            for (int i = 0; i < size / 2; i++) {
                other[i] = (part[2 * i] + part[2 * i + 1]) * (float)M_SQRT1_2;
                other[size / 2 + i] = (part[2 * i] - part[2 * i + 1]) * (float)M_SQRT1_2;
            }
            memcpy(part, other, sizeof other);
        }
    }
}
