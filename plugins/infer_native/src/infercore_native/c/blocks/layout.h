// How a matrix in one of GGML's block formats is held. This folder is compiled for each FORMAT that a model has.
//
// Its bytes are the file's, transposed in words of four, so that each lane of a vector works on one output. A line has
// one word from each row of a strip. The lines of codes, in the order [strip][block][word], are dealt out to planes as
// in kernels.h. After the planes comes the rest of each block, [strip][block]: lines of its other words, and then any
// scale that fills no word.
#pragma once
#include "../byte_products.h"
#include "../kernels.h"

enum {
    STRIP = 2 * LANES,
    LINE = 4 * STRIP,
    RUN = 32,  // inputs that share a scale
    RUN_STEPS = RUN / 4,
    SPAN = STRETCH / RUN,  // runs in the longest block
};

enum { Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4, Q4_1 };

// Where a block in the file has each of its parts
static const struct {
    int runs, codes_at, code_words, others_at, other_words, scale_at, scale_bytes;
} SHAPES[] = {
    [Q4_0] = {1, 2, 4, 0, 0, 0, 2},   [Q5_0] = {1, 6, 4, 2, 1, 0, 2},    [Q8_0] = {1, 2, 8, 0, 0, 0, 2},
    [Q4_K] = {8, 16, 32, 0, 4, 0, 0}, [Q5_K] = {8, 16, 40, 0, 4, 0, 0},  [Q6_K] = {8, 0, 48, 192, 4, 208, 2},
    [IQ4_NL] = {1, 2, 4, 0, 0, 0, 2}, [IQ4_XS] = {8, 8, 32, 0, 2, 0, 0}, [MXFP4] = {1, 1, 4, 0, 0, 0, 1},
    [Q4_1] = {1, 4, 4, 0, 1, 0, 0},
};

#define SHAPE SHAPES[FORMAT]
#define OWN_PLANES MIN(PLANES, SHAPE.code_words)
#define REST_BYTES (4 * SHAPE.other_words + SHAPE.scale_bytes)

// One block of each row of a strip
typedef struct {
    uint8_t *codes, *rest;
    size_t plane_bytes;
} Place;

INLINE void advance(Place *at, size_t blocks) {
    at->codes += blocks * (SHAPE.code_words / OWN_PLANES) * LINE;
    at->rest += blocks * REST_BYTES * STRIP;
}

INLINE Place first_block(const Matrix *matrix, size_t strip) {
    const size_t blocks = matrix->columns / RUN / SHAPE.runs;
    const size_t plane_bytes = matrix->rows * blocks * 4 * SHAPE.code_words / OWN_PLANES + 64;  // odd cache lines
    Place at = {matrix->data, matrix->data + OWN_PLANES * plane_bytes, plane_bytes};
    advance(&at, strip * blocks);
    return at;
}

INLINE uint8_t *line_of(const Place *at, int word) {
    return at->codes + word % OWN_PLANES * at->plane_bytes + word / OWN_PLANES * LINE;
}
