// Writes the KV cache, and reads latents back as values.
#include "kv_cache.h"

#include "hadamard.h"
#include "transposition.h"

// Returns their scale as a float16. It is rounded first, so that the codes suit it as it is stored.
static uint16_t round_to_int8(const float *x, int count, int8_t *codes) {
    floats largest = {0}, poison = {0};
    for (int i = 0; i < count; i += LANES) {
        const floats some = load_some(x + i, count - i);
        largest = greater(largest, magnitude(some)), poison += some * 0;
    }
    uint16_t halves[LANES];
    store_halves(halves, clamp(splat(max_of(largest) / 127), 0x1p-24f, 65504) + sum_of(poison));
    const floats factor = 1 / load_halves(halves);
    for (int i = 0; i < count; i += LANES)
        store_int8(codes + i, rounded(clamp(load_some(x + i, count - i) * factor, -127, 127)));
    return halves[0];
}

// Writes `count` numbers, `stride` apart, and in int8 their `scale`.
static void put(int item, const float *x, int count, char *to, size_t stride, uint16_t *scale) {
    uint16_t halves[count + LANES];
    int8_t codes[count + LANES];
    if (item == 1) *scale = round_to_int8(x, count, codes);
    for (int i = 0; item == 2 && i < count; i += LANES)
        store_halves(halves + i, clamp(load_some(x + i, count - i), -65504, 65504));
    if (stride == 1) memcpy(to, item == 1 ? (void *)codes : item == 2 ? (void *)halves : (const void *)x, count * item);
    else if (item == 1) for (int i = 0; i < count; i++) to[i * stride] = codes[i];
    else if (item == 2) for (int i = 0; i < count; i++) ((uint16_t *)to)[i * stride] = halves[i];
    else for (int i = 0; i < count; i++) ((float *)to)[i * stride] = x[i];
}

static void rotate(const Attention *spec, int position, float *head) {
    const int pairs = spec->rope->pairs;
    const float *restrict cosines = spec->rope->cosines + (size_t)position * pairs;
    const float *restrict sines = spec->rope->sines + (size_t)position * pairs;
    float *restrict low = head, *restrict high = low + spec->rope->half;
    for (int i = 0; i < pairs; i++) {
        const float a = low[i], b = high[i];
        low[i] = a * cosines[i] - b * sines[i], high[i] = b * cosines[i] + a * sines[i];
    }
}

static void cache_head(const Attending *work, const Row *row, int position, int head, float *heads) {
    const Attention *spec = work->spec;
    const int dim = spec->head_dim, group = spec->heads / spec->kv_heads, item = spec->item, slot = position % PAGE;
    float *key = heads + (spec->heads + head) * dim;
    for (int i = 0; i < group + !spec->is_shared; i++) {
        float *own = i < group ? heads + (head * group + i) * dim : key;
        rotate(spec, position, own);
        if (item == 1) spread(own, key_dim(spec));
    }
    if (spec->is_shared) return;
    char *keys = keys_of(work, row, position / PAGE, head), *values = keys + PAGE * key_dim(spec) * item;
    uint16_t *scales = (uint16_t *)(keys + numbers_size(spec)) + (item == 1) * slot;
    uint16_t *later = scales + (item == 1) * PAGE;
    put(item, key, key_dim(spec), keys + slot * item, PAGE, scales);
    if (spec->is_latent) put(item, key + key_dim(spec), spec->value_dim, values + slot * item, PAGE, later);
    else put(item, key + spec->kv_heads * dim, dim, values + slot * padded(dim) * item, 1, later);
}

void rotate_and_cache(const void *context, int first, int end) {
    const Attending *work = context;
    const Row *row = work->rows;
    for (int index = first, before = 0; index < end; index++) {
        const int token = index % work->count;
        if (token == 0) row = work->rows, before = 0;
        while (token >= before + row->length) before += row++->length;
        float *heads = work->qkv + token * qkv_size(work->spec);
        cache_head(work, row, row->start + token - before, index / work->count, heads);
    }
}

// The values' padding is 0.
INLINE void transpose(const int item, const char *latents, size_t value_dim, char *values) {
    const size_t size = 16 / item, width = padded(value_dim);
    for (size_t slot = 0; slot < PAGE; slot += size) {
        for (size_t first = 0; first < width; first += size) {
            Sixteen rows[16];
            UNROLLED for (size_t i = 0; i < size; i++) {
                if (first + i < value_dim) memcpy(rows + i, latents + ((first + i) * PAGE + slot) * item, 16);
                else rows[i] = (Sixteen){0};
            }
            transpose_square(item, rows);
            UNROLLED for (size_t i = 0; i < size; i++)
                memcpy(values + ((slot + i) * width + first) * item, rows + i, 16);
        }
    }
}

const char *latents_as_values(const Attention *spec, const char *keys, char *values) {
    const char *latents = keys + key_dim(spec) * PAGE * spec->item;
    if (spec->item == 1) transpose(1, latents, spec->value_dim, values);
    else if (spec->item == 2) transpose(2, latents, spec->value_dim, values);
    else transpose(4, latents, spec->value_dim, values);
    return values;
}
