// Transposes squares whose rows are sixteen bytes. Compilers turn each list of elements into one shuffle.
#pragma once
#include "vectors.h"

typedef uint8_t Sixteen __attribute__((vector_size(16)));

// Takes elements of `item` bytes from `a` and `b` in turn, from their first or second `half`.
INLINE Sixteen interleaved(const int item, const int half, Sixteen a, Sixteen b) {
#define BYTE(i) ((i) / item % 2 ? b : a)[8 * half + (i) / (2 * item) * item + (i) % item]
#define FOUR(i) BYTE(i), BYTE(i + 1), BYTE(i + 2), BYTE(i + 3)
    return (Sixteen){FOUR(0), FOUR(4), FOUR(8), FOUR(12)};
#undef FOUR
#undef BYTE
}

// A perfect shuffle of the rows, once for each bit of their index, does that.
INLINE void transpose_square(const int item, Sixteen *rows) {
    const int size = 16 / item;
    Sixteen mixed[16];
    UNROLLED for (int bit = 1; bit < size; bit *= 2) {
        UNROLLED for (int i = 0; i < size; i++) mixed[i] = interleaved(item, i % 2, rows[i / 2], rows[(size + i) / 2]);
        UNROLLED for (int i = 0; i < size; i++) rows[i] = mixed[i];
    }
}
