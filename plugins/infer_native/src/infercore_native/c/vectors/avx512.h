// AVX-512 without VNNI: AVX2's way of multiplying bytes, at twice the width.
#define HAS_NARROW_SUMS true
#include "x86_512.h"

INLINE bytes with_sign_of(bytes x, bytes signs) {
    return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(signs), (bytes){0}, x);
}

#include "x86_narrow.h"
