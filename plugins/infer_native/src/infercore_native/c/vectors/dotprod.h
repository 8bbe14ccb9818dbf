// NEON with a dot product of signed bytes, as on a Raspberry Pi 5, Graviton 2 and Apple's M1.
#include "arm.h"

INLINE ints dot(ints sum, bytes weights, bytes inputs) { return (ints)vdotq_s32((int32x4_t)sum, weights, inputs); }
