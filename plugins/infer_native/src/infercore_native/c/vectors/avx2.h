// AVX2. Products of bytes are added in pairs, to sums of 16 bits.
#define HAS_NARROW_SUMS true
#include "x86_256.h"

INLINE bytes with_sign_of(bytes x, bytes signs) { return _mm256_sign_epi8(x, signs); }

#include "x86_narrow.h"
