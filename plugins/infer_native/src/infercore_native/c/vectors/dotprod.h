// NEON with a dot product of signed bytes, as on a Raspberry Pi 5, Graviton 2 and Apple's M1.
#define HAS_DOT_BY_LANE true
#include "arm.h"

// Every lane of a sum takes its inputs from the first lane, which saves a broadcast. From intrinsics, GCC would clear
// the other lanes, and clang would load a whole group ahead and run out of registers.
INLINE bytes four_inputs(const void *from) {
    bytes x;
    __asm__ volatile("ldr %s0, %1" : "=w"(x) : "m"(*(const int8_t(*)[4])from));
    return x;
}

INLINE ints dot(ints sum, bytes weights, bytes inputs) {
    __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(weights), "w"(inputs));
    return sum;
}
