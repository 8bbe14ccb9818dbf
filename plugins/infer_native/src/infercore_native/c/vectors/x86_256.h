// What AVX2 and AVX-VNNI share.
#include <immintrin.h>

#define LANES 8
#define REGISTERS 16
#define OP(name) _mm256_##name
typedef __m256i bytes;

#include "x86.h"

INLINE floats low_halves(words x) {
    const bytes low = (bytes)(x & 0xffff);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE void store_halves(void *to, floats x) { _mm_storeu_si128(to, _mm256_cvtps_ph(x, 0)); }
INLINE ints load_int8(const void *from) { return (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
INLINE bytes table_of(const void *sixteen) { return _mm256_broadcastsi128_si256(_mm_loadu_si128(sixteen)); }

INLINE void store_int8(void *to, ints x) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((bytes)x), _mm256_extracti128_si256((bytes)x, 1));
    _mm_storel_epi64(to, _mm_packs_epi16(shorts, shorts));
}

INLINE float sum_of(floats x) { return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7])); }

INLINE float max_of(floats x) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return MAX(two[0], two[1]);
}
