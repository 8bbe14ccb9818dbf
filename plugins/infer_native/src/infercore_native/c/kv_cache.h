// Where a page of the KV cache has each head. `Attention` in kernels.h describes the layout.
#pragma once
#include "kernels.h"

INLINE int padded(int value_dim) { return CEIL_DIV(value_dim, 64) * 64; }
INLINE size_t item_of(const Attention *spec) { return spec->is_half ? 2 : 4; }

INLINE char *keys_of(const Attending *work, const Row *row, int page, int head) {
    const Attention *spec = work->spec;
    const size_t size = (size_t)PAGE * (spec->head_dim + (spec->is_latent ? 0 : padded(spec->value_dim)));
    return row->pages[spec->page_table][page] + spec->cache_offset + head * size * item_of(spec);
}

// Applies RoPE to the queries and keys of some positions of an `Attending`, and caches their keys and values.
Work rotate_and_cache;

// Copies the latents in a page of keys to `values`, laid out as a page's values are, and returns that.
const char *latents_as_values(const Attention *spec, const char *keys, char *values);
