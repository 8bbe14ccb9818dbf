// What is the same at both of x86's widths. OP names an intrinsic of the width in use.
#include "types.h"

INLINE floats splat(float x) { return OP(set1_ps)(x); }
INLINE floats fused(floats a, floats b, floats c) { return OP(fmadd_ps)(a, b, c); }
INLINE floats greater(floats a, floats b) { return OP(max_ps)(a, b); }
INLINE floats lesser(floats a, floats b) { return OP(min_ps)(a, b); }
INLINE ints rounded(floats x) { return (ints)OP(cvtps_epi32)(x); }
INLINE bytes looked_up(bytes table, bytes indexes) { return OP(shuffle_epi8)(table, indexes); }

INLINE void relax(void) { _mm_pause(); }

// Makes denormals 0, both those that go in and those that come out, and returns the mode that was.
INLINE uint64_t flush_denormals(void) {
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);
    return mode;
}

INLINE void restore_denormals(uint64_t mode) { _mm_setcsr(mode); }
