// Where a page of the KV cache has each head. `Attention` in kernels.h describes the layout.
#pragma once
#include "kernels.h"

INLINE int padded(int value_dim) { return CEIL_DIV(value_dim, 64) * 64; }

// Of a latent key, only the part before the latent is a key alone.
INLINE int key_dim(const Attention *spec) { return spec->head_dim - (spec->is_latent ? spec->value_dim : 0); }

// The bytes of one head's keys and values in a page. Any scales follow them.
INLINE size_t numbers_size(const Attention *spec) {
    return (size_t)PAGE * (spec->head_dim + (spec->is_latent ? 0 : padded(spec->value_dim))) * spec->item;
}

INLINE char *keys_of(const Attending *work, const Row *row, int page, int head) {
    const Attention *spec = work->spec;
    const size_t size = numbers_size(spec) + (spec->item == 1) * 2 * PAGE * sizeof(uint16_t);
    return row->pages[spec->page_table][page] + spec->cache_offset + head * size;
}

// Applies RoPE to the queries and keys of an `Attending`, and caches its keys and values. An index is one position of
// one KV head, in the order [head][position].
Work rotate_and_cache;

// Copies the latents in a page of keys to `values`, laid out as a page's values are, and returns that.
const char *latents_as_values(const Attention *spec, const char *keys, char *values);
