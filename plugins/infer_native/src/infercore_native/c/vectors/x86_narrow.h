// Products of bytes on x86 without VNNI. Each empty `asm` stops GCC from putting off additions, and spilling.

// Pairs of products are summed in 16 bits, which a weight plus 128 would overflow. So the input takes its sign.
INLINE ints dot(ints sum, bytes weights, bytes inputs) {
    const bytes pairs = OP(maddubs_epi16)(OP(abs_epi8)(weights), with_sign_of(inputs, weights));
    sum += (ints)OP(madd_epi16)(pairs, OP(set1_epi16)(1));
    __asm__("" : "+v"(sum));
    return sum;
}

// Each lane has two sums of 16 bits, which takes half the multiplications that sums of 32 would.
INLINE bytes add_products(bytes sum, bytes codes, bytes inputs) {
    sum = OP(add_epi16)(sum, OP(maddubs_epi16)(codes, inputs));
    __asm__ volatile("" : "+v"(sum));
    return sum;
}

INLINE ints as_factor(ints x) { return (ints)((words)x << 16 | ((words)x & 0xffff)); }
INLINE ints widened(bytes sum, ints factor) { return (ints)OP(madd_epi16)(sum, (bytes)factor); }
