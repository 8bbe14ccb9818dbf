// What AVX-512 has with or without VNNI.
#include <immintrin.h>

#define LANES 16
#define REGISTERS 32
#define OP(name) _mm512_##name
typedef __m512i bytes;

#include "x86.h"

INLINE floats low_halves(words x) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((bytes)x)); }
INLINE floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE void store_halves(void *to, floats x) { _mm256_storeu_si256(to, _mm512_cvtps_ph(x, 0)); }
INLINE ints load_int8(const void *from) { return (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE void store_int8(void *to, ints x) { _mm_storeu_si128(to, _mm512_cvtsepi32_epi8((bytes)x)); }
INLINE bytes table_of(const void *sixteen) { return _mm512_broadcast_i32x4(_mm_loadu_si128(sixteen)); }
INLINE float sum_of(floats x) { return _mm512_reduce_add_ps(x); }
INLINE float max_of(floats x) { return _mm512_reduce_max_ps(x); }
