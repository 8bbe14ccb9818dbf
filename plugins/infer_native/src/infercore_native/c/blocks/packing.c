// Lays out a matrix that is in a block format. No weight changes.
#include "../transposition.h"
#include "layout.h"

// Writes four words of each of a strip's rows to four lines.
INLINE void transpose(const uint8_t *from, size_t stride, uint8_t *const lines[4]) {
    UNROLLED for (int row = 0; row < STRIP; row += 4) {
        Sixteen square[4];
        UNROLLED for (int i = 0; i < 4; i++) memcpy(square + i, from + (row + i) * stride, sizeof *square);
        transpose_square(4, square);
        UNROLLED for (int i = 0; i < 4; i++) memcpy(lines[i] + 4 * row, square + i, sizeof *square);
    }
}

// Q5_0 has the fifth bit of input 4s + i at that place in a word. As in Q5_K, it goes to bit s of byte i.
static void regroup_fifth_bits(uint8_t *line) {
    for (uint8_t *at = line; at < line + LINE; at += sizeof(bytes)) {
        const words bits = (words)load_bytes(at);
        words moved = {0};
        UNROLLED for (int i = 0; i < RUN; i++) moved |= (bits >> i & 1) << (i % 4 * 8 + i / 4);
        memcpy(at, &moved, sizeof moved);
    }
}

INLINE void pack_block(const uint8_t *block, size_t stride, const Place *at) {
    for (int word = 0; word < SHAPE.code_words; word += 4) {
        uint8_t *lines[4];
        UNROLLED for (int i = 0; i < 4; i++) lines[i] = line_of(at, word + i);
        transpose(block + SHAPE.codes_at + 4 * word, stride, lines);
    }
    uint8_t *scales = at->rest + SHAPE.other_words * LINE;
    for (int row = 0; row < STRIP; row++, block += stride) {
        for (int word = 0; word < SHAPE.other_words; word++)
            memcpy(at->rest + word * LINE + 4 * row, block + SHAPE.others_at + 4 * word, 4);
        memcpy(scales + row * SHAPE.scale_bytes, block + SHAPE.scale_at, SHAPE.scale_bytes);
    }
    if (FORMAT == Q5_0) regroup_fifth_bits(at->rest);
}

// Writes whole tiles, from row `first` up to `end`, given the file's bytes of just those `rows`.
EXPORT void pack_blocks(const Matrix *matrix, int first, int end, const uint8_t *rows) {
    const size_t block_bytes = 4 * SHAPE.code_words + REST_BYTES;
    const size_t stride = matrix->columns / RUN / SHAPE.runs * block_bytes;
    Place at = first_block(matrix, first / STRIP);
    for (int row = first; row < end; row += STRIP, rows += STRIP * stride)
        for (size_t i = 0; i < stride; i += block_bytes, advance(&at, 1)) pack_block(rows + i, stride, &at);
}
