// AVX-512 with VNNI, a dot product of unsigned and signed bytes.
#define WEIGHT_OFFSET 128
#include "x86_512.h"

INLINE ints dot(ints sum, bytes weights, bytes inputs) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));  // GCC's intrinsic copies registers
    return sum;
}
