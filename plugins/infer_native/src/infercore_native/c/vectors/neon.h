// Plain NEON, as on a Raspberry Pi 4. No input is -128, so a pair of products fits in 16 bits.
#include "arm.h"

INLINE ints dot(ints sum, bytes weights, bytes inputs) {
    const int16x8_t low = vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
    return (ints)vpadalq_s16((int32x4_t)sum, vpaddq_s16(low, vmull_high_s8(weights, inputs)));
}
