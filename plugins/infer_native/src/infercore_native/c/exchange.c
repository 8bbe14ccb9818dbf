// Adds up the partial results of a group's members. Each sums what all of them sent, its own included, in the order of
// the ranks. So they all have the same stream, however it was rounded on the way.
#include "decoder.h"

enum { BLOCK = 32 };  // numbers that share a scale

// A row is floats, or else blocks, each of a float scale and then codes of so many bits.
INLINE int64_t encoded_size(int bits, int width) {
    return bits == 32 ? 4 * (int64_t)width : (int64_t)CEIL_DIV(width, BLOCK) * (4 + BLOCK * bits / 8);
}

// Magnitudes are compared as integers, among which a NaN is the greatest. So it reaches the scale.
INLINE void encode_block(int bits, const float *x, char *block) {
    int32_t words[BLOCK], most = 0;
    memcpy(words, x, sizeof words);
    for (int i = 0; i < BLOCK; i++) most = MAX(most, words[i] & INT32_MAX);
    float scale;
    memcpy(&scale, &most, sizeof scale);
    scale /= (1 << (bits - 1)) - 1;
    memcpy(block, &scale, sizeof scale);
    const float factor = scale > 1e-30f ? 1 / scale : 0;
    if (factor == 0) memset(words, 0, sizeof words);  // C has no integer for a NaN, nor for infinity times 0
    else for (int i = 0; i < BLOCK; i++) words[i] = x[i] * factor + __builtin_copysignf(0.5f, x[i]);
    if (bits == 8) for (int i = 0; i < BLOCK; i++) ((int8_t *)block)[4 + i] = words[i];
    else for (int i = 0; i < BLOCK; i++) ((int16_t *)block)[2 + i] = words[i];
}

INLINE void add_block(int bits, const char *restrict block, int count, float *restrict y) {
    float scale;
    memcpy(&scale, block, sizeof scale);
    if (bits == 8) for (int i = 0; i < count; i++) y[i] += scale * ((const int8_t *)block)[4 + i];
    else for (int i = 0; i < count; i++) y[i] += scale * ((const int16_t *)block)[2 + i];
}

EXPORT void encode_row(int bits, int width, const float *x, char *row) {
    if (bits == 32) return (void)memcpy(row, x, 4 * (size_t)width);
    const int whole = width / BLOCK * BLOCK, size = encoded_size(bits, BLOCK);
    for (int at = 0; at < whole; at += BLOCK, row += size) encode_block(bits, x + at, row);
    if (whole < width) encode_block(bits, memcpy((float[BLOCK]){0}, x + whole, 4 * (width - whole)), row);
}

EXPORT void add_row(int bits, int width, const char *row, float *y) {
    if (bits == 32) {
        for (int i = 0; i < width; i++) y[i] += ((const float *)row)[i];
        return;
    }
    const int whole = width / BLOCK * BLOCK, size = encoded_size(bits, BLOCK);
    for (int at = 0; at < whole; at += BLOCK, row += size) add_block(bits, row, BLOCK, y + at);
    if (whole < width) add_block(bits, row, width - whole, y + whole);
}

typedef struct {
    const Pass *pass;
    float *x;
    size_t row_bytes;
} Summing;

INLINE char *row_of(const Summing *job, size_t rank, int token) {
    return job->pass->group.parts + (rank * job->pass->count + token) * job->row_bytes;
}

static void encode_rows(const void *context, int first, int end) {
    const Summing *job = context;
    const Group *group = &job->pass->group;
    const size_t width = job->pass->hidden_size;
    for (int token = first; token < end; token++)
        encode_row(group->bits, width, job->x + token * width, row_of(job, group->rank, token));
}

static void sum_rows(const void *context, int first, int end) {
    const Summing *job = context;
    const Group *group = &job->pass->group;
    const size_t width = job->pass->hidden_size;
    for (int token = first; token < end; token++) {
        float *sum = memset(job->x + token * width, 0, width * sizeof *sum);
        for (int rank = 0; rank < group->size; rank++) add_row(group->bits, width, row_of(job, rank, token), sum);
    }
}

bool all_reduce(const Pass *pass, float *x) {
    if (!pass->group.size) return true;
    const Summing job = {pass, x, encoded_size(pass->group.bits, pass->hidden_size)};
    in_parallel(pass->pool, pass->count, FEWEST_POSITIONS, encode_rows, &job);
    if (!pass->group.all_gather(pass->count * job.row_bytes)) return false;
    in_parallel(pass->pool, pass->count, FEWEST_POSITIONS, sum_rows, &job);
    return true;
}
