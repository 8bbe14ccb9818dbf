// AVX-VNNI: AVX2's registers, with a dot product of unsigned and signed bytes.
#define WEIGHT_OFFSET 128
#include "x86_256.h"

// GCC's intrinsic copies registers. Without the prefix, the assembler would take AVX-512's encoding.
INLINE ints dot(ints sum, bytes weights, bytes inputs) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
    return sum;
}
