// The fastest that one thread reads memory and multiplies bytes, with the native engine's vector operations.
#include "vectors.h"

#define EXPORT __attribute__((visibility("default")))

enum { SUMS = 12, AHEAD = 1024 };

// Reads `size` bytes along several `streams`.
EXPORT void read_memory(const char *from, size_t size, size_t streams) {
    const size_t apart = (size / streams - 128) / 64 * 64 | 64;
    bytes all = {0};
    for (size_t at = 0; at < apart; at += 64) {
        for (const char *line = from + at; line < from + at + streams * apart; line += apart) {
            __builtin_prefetch(line + AHEAD);
            UNROLLED for (size_t i = 0; i < 64; i += sizeof all) all ^= load_bytes(line + i);
        }
    }
    volatile bytes kept = all;
    (void)kept;
}

// Returns how many products it has added up, all in registers.
EXPORT size_t multiply_bytes(size_t rounds) {
    bytes sums[SUMS] = {0}, codes = each_byte(3), inputs = each_byte(5);
    for (size_t round = 0; round < rounds; round++) {
        UNROLLED for (int i = 0; i < SUMS; i++) {
#ifdef __x86_64__
            __asm__ volatile("" : "+v"(inputs));  // so that no product is known ahead
#else
            __asm__ volatile("" : "+w"(inputs));
#endif
            sums[i] = add_products(sums[i], codes, inputs);
        }
    }
    volatile bytes kept;
    UNROLLED for (int i = 0; i < SUMS; i++) kept = sums[i];
    (void)kept;
    return rounds * SUMS * sizeof codes;
}
