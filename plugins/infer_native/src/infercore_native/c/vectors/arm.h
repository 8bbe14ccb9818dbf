// What every 64-bit Arm has.
#include <arm_neon.h>

#define LANES 4
#define REGISTERS 32
typedef int8x16_t bytes;

#include "types.h"

INLINE floats splat(float x) { return (floats)vdupq_n_f32(x); }
INLINE floats greater(floats a, floats b) { return (floats)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE floats lesser(floats a, floats b) { return (floats)vminq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE ints rounded(floats x) { return (ints)vcvtnq_s32_f32((float32x4_t)x); }
INLINE float sum_of(floats x) { return vaddvq_f32((float32x4_t)x); }
INLINE float max_of(floats x) { return vmaxvq_f32((float32x4_t)x); }
INLINE bytes table_of(const void *sixteen) { return vld1q_s8(sixteen); }
INLINE bytes looked_up(bytes table, bytes indexes) { return vqtbl1q_s8(table, (uint8x16_t)indexes); }

INLINE floats fused(floats a, floats b, floats c) {
    return (floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE floats low_halves(words x) { return (floats)vcvt_f32_f16((float16x4_t)vmovn_u32((uint32x4_t)x)); }
INLINE floats load_halves(const void *from) { return (floats)vcvt_f32_f16((float16x4_t)vld1_u8(from)); }
INLINE void store_halves(void *to, floats x) { vst1_u8(to, (uint8x8_t)vcvt_f16_f32((float32x4_t)x)); }

INLINE ints load_int8(const void *from) {
    int32_t four;
    memcpy(&four, from, sizeof four);
    return (ints)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(four))));
}

INLINE void store_int8(void *to, ints x) {
    const int16x4_t shorts = vqmovn_s32((int32x4_t)x);
    const int32_t four = vget_lane_s32((int32x2_t)vqmovn_s16(vcombine_s16(shorts, shorts)), 0);
    memcpy(to, &four, sizeof four);
}

INLINE void relax(void) { __asm__ volatile("isb"); }  // `yield` takes no time on a core with one thread

INLINE void restore_denormals(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }

// Makes denormals 0, and returns the mode that was.
INLINE uint64_t flush_denormals(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    restore_denormals(mode | 1 << 24);
    return mode;
}
