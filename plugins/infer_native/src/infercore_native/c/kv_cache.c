// Writes the KV cache, and reads latents back as values.
#include "kv_cache.h"

static void put(const Attention *spec, char *to, size_t stride, const float *x) {
    if (!spec->is_half) {
        for (int i = 0; i < spec->head_dim; i++) ((float *)to)[i * stride] = x[i];
        return;
    }
    uint16_t halves[spec->head_dim + LANES];
    for (int i = 0; i < spec->head_dim; i += LANES)
        store_halves(halves + i, clamp(load_some(x + i, spec->head_dim - i), -65504, 65504));
    if (stride == 1) memcpy(to, halves, spec->head_dim * sizeof *halves);
    else for (int i = 0; i < spec->head_dim; i++) ((uint16_t *)to)[i * stride] = halves[i];
}

void rotate_and_cache(const void *context, int first, int end) {
    const Attending *work = context;
    const Attention *spec = work->spec;
    const int dim = spec->head_dim, pairs = spec->rope->pairs;
    const Row *row = work->rows;
    for (int token = first, before = 0; token < end; token++) {
        while (token >= before + row->length) before += row++->length;
        const int position = row->start + token - before, slot = position % PAGE;
        float *heads = work->qkv + token * qkv_size(spec);
        const float *restrict cosines = spec->rope->cosines + (size_t)position * pairs;
        const float *restrict sines = spec->rope->sines + (size_t)position * pairs;
        for (int head = 0; head < spec->heads + new_keys(spec); head++) {
            float *restrict low = heads + head * dim, *restrict high = low + spec->rope->half;
            for (int i = 0; i < pairs; i++) {
                const float a = low[i], b = high[i];
                low[i] = a * cosines[i] - b * sines[i], high[i] = b * cosines[i] + a * sines[i];
            }
        }
        for (int head = 0; head < new_keys(spec); head++) {
            char *keys = keys_of(work, row, position / PAGE, head);
            put(spec, keys + slot * item_of(spec), PAGE, heads + (spec->heads + head) * dim);
            if (spec->is_latent) continue;
            char *values = keys + (PAGE * dim + slot * padded(dim)) * item_of(spec);
            put(spec, values, 1, heads + (spec->heads + spec->kv_heads + head) * dim);
        }
    }
}

// Transposes two squares that lie side by side, each as wide as half a vector of 32 bytes. A perfect shuffle of the
// rows, once for each bit of their index, does that. Rows from `present` on are 0.
INLINE void transpose_pair(const int item, const char *from, int present, char *to, size_t to_stride) {
    const int size = 16 / item;
    __m256i rows[8], mixed[8];
    UNROLLED for (int i = 0; i < size; i++)
        rows[i] = i < present ? _mm256_loadu_si256((const void *)(from + i * PAGE * item)) : _mm256_setzero_si256();
    UNROLLED for (int bit = 1; bit < size; bit *= 2) {
        UNROLLED for (int i = 0; i < size / 2; i++) {
            const __m256i a = rows[i], b = rows[i + size / 2];
            mixed[2 * i] = item == 2 ? _mm256_unpacklo_epi16(a, b) : _mm256_unpacklo_epi32(a, b);
            mixed[2 * i + 1] = item == 2 ? _mm256_unpackhi_epi16(a, b) : _mm256_unpackhi_epi32(a, b);
        }
        UNROLLED for (int i = 0; i < size; i++) rows[i] = mixed[i];
    }
    UNROLLED for (int i = 0; i < size; i++) {
        _mm_storeu_si128((void *)(to + i * to_stride), _mm256_castsi256_si128(rows[i]));
        _mm_storeu_si128((void *)(to + (size + i) * to_stride), _mm256_extracti128_si256(rows[i], 1));
    }
}

INLINE void transpose(const int item, const char *latents, int value_dim, char *values) {
    const size_t size = 16 / item, width = padded(value_dim);
    for (size_t slot = 0; slot < PAGE; slot += 2 * size)
        for (size_t i = 0; i < width; i += size)
            transpose_pair(item, latents + (i * PAGE + slot) * item, value_dim - (int)i,
                           values + (slot * width + i) * item, width * item);
}

const char *latents_as_values(const Attention *spec, const char *keys, char *values) {
    const char *latents = keys + (spec->head_dim - spec->value_dim) * PAGE * item_of(spec);
    if (spec->is_half) transpose(2, latents, spec->value_dim, values);
    else transpose(4, latents, spec->value_dim, values);
    return values;
}
