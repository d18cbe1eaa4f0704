// Reading a matrix of any strides, a tile at a time.
//
// A vector holds one value from each of LANES rows, which are called a strip. A tile is some of a strip's columns.
// So the amax of a block along the inner dimension is a plain maximum of vectors, a scale rule serves LANES blocks at
// once, and the vectors are already those that a matmul reads.
#pragma once

#include "vectors.h"

constexpr int64_t TILE = 32;        // columns, unless a block has more
constexpr int64_t WIDE_TILE = 128;  // the most that a tile has
constexpr int64_t CACHE_LINE = 16;  // floats

struct Matrix {
    const float* data;
    int64_t members, groups, rows, inner;  // members have their own scales, and groups share a tensor's scale
    int64_t member_stride, group_stride, row_stride, inner_stride;

    int64_t strips() const { return ceil_div(rows, LANES); }
    int64_t tiles(int64_t length) const { return groups * strips() * ceil_div(inner, length); }
    bool is_column_major() const { return row_stride == 1 && inner_stride != 1; }
    Matrix transposed() const {
        return {data, members, groups, inner, rows, member_stride, group_stride, inner_stride, row_stride};
    }
};

struct Place {
    int64_t group, strip, column;
};

// Fills a tile of `length` vectors, with zeros beyond the matrix.
inline void read_tile(const Matrix& matrix, Place at, int64_t length, Floats* tile) {
    const int64_t top = at.strip * LANES, rows = matrix.rows - top, columns = matrix.inner - at.column;
    const int64_t down = matrix.row_stride, across = matrix.inner_stride;
    const float* from = matrix.data + at.group * matrix.group_stride + top * down + at.column * across;

    // Tiles read many distant lines a little at a time, which the hardware does not foresee. So each fetches its share
    // of the band of lines that comes next, in one piece.
    const int64_t band = matrix.is_column_major() ? length : LANES, along = matrix.is_column_major() ? top : at.column;
    const float* ahead = from + band * std::max(down, across) + along * (band - 1);
    for (int64_t k = 0; k < length * LANES; k += CACHE_LINE) __builtin_prefetch(ahead + k);

    if (matrix.is_column_major()) {
        for (int64_t k = 0; k < length; k++) tile[k] = k < columns ? load(from + k * across, rows) : Floats{};
    } else if (across == 1) {
        for (int64_t k = 0; k < length; k += LANES) {
            Floats square[LANES];
#pragma GCC unroll 16
            for (int row = 0; row < LANES; row++)
                square[row] = row < rows ? load(from + row * down + k, columns - k) : Floats{};
            transpose(square);
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++) tile[k + i] = square[i];
        }
    } else {
        for (int64_t k = 0; k < length; k++)
            for (int row = 0; row < LANES; row++)
                tile[k][row] = row < rows && k < columns ? from[row * down + k * across] : 0;
    }
}

// Calls `visit(place, tile)` for the tiles from `begin` to `end`, which are numbered as they lie in memory.
template <typename Visit>
void for_tiles(const Matrix& matrix, int64_t length, int64_t begin, int64_t end, Visit visit) {
    const int64_t strips = matrix.strips(), per_strip = ceil_div(matrix.inner, length);
    Floats tile[WIDE_TILE];
    for (int64_t index = begin; index < end; index++) {
        const int64_t group = index / (strips * per_strip), rest = index % (strips * per_strip);
        const Place at = matrix.is_column_major() ? Place{group, rest % strips, rest / strips * length}
                                                  : Place{group, rest / per_strip, rest % per_strip * length};
        read_tile(matrix, at, length, tile);
        visit(at, tile);
    }
}

inline Floats amax_of(const Floats* values, int64_t count) {
    Floats found = {};
    for (int64_t k = 0; k < count; k++) found = raise(found, values[k]);
    return found;
}

// Of some rows of a row-major matrix, counted through its groups. Each lane has that of a part of them.
inline Floats amax_of_rows(const Matrix& matrix, int64_t begin, int64_t end) {
    Floats found = {};
    for (int64_t row = begin; row < end; row++) {
        const float* from =
            matrix.data + row / matrix.rows * matrix.group_stride + row % matrix.rows * matrix.row_stride;
        int64_t k = 0;
        for (; k + LANES < matrix.inner; k += LANES) found = raise(found, load(from + k, LANES));
        found = raise(found, load(from + k, matrix.inner - k));
    }
    return found;
}
