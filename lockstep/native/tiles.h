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

struct Place {
    int64_t group, strip, column;
};

struct Region {
    int64_t group, first_strip, end_strip, first_column, end_column;
};

struct Matrix {
    const float* data;
    int64_t members, groups, rows, inner;  // members have their own scales, and groups share a tensor's scale
    int64_t member_stride, group_stride, row_stride, inner_stride;

    int64_t strips() const { return ceil_div(rows, LANES); }
    bool is_column_major() const { return row_stride == 1 && inner_stride != 1; }
    const float* at(Place place) const {
        return data + place.group * group_stride + place.strip * LANES * row_stride + place.column * inner_stride;
    }
};

// Fills a tile of `length` vectors, with zeros beyond the matrix.
inline void read_tile(const Matrix& matrix, Place at, int64_t length, Floats* tile) {
    const int64_t rows = matrix.rows - at.strip * LANES, columns = matrix.inner - at.column;
    const int64_t down = matrix.row_stride, across = matrix.inner_stride;
    const float* from = matrix.at(at);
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

// Writes TILE vectors into a dense [groups, rows, columns], as far as that reaches.
inline void write_tile(const Floats* tile, Place at, int64_t rows, int64_t columns, float* matrix) {
    float* to = matrix + (at.group * rows + at.strip * LANES) * columns + at.column;
    for (int64_t k = 0; k < TILE; k += LANES) {
        Floats square[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) square[i] = tile[k + i];
        transpose(square);
#pragma GCC unroll 16
        for (int row = 0; row < LANES; row++)
            if (at.strip * LANES + row < rows) store(to + row * columns + k, square[row], columns - at.column - k);
    }
}

// Calls `visit(place, tile)` for a region's tiles, band by band. A band is LANES rows of a row-major matrix, or
// `length` columns of a column-major one.
template <typename Visit>
void for_tiles(const Matrix& matrix, const Region& region, int64_t length, Visit visit) {
    const bool by_columns = matrix.is_column_major();
    const int64_t strips = region.end_strip - region.first_strip;
    const int64_t per_strip = ceil_div(region.end_column - region.first_column, length);
    const int64_t bands = by_columns ? per_strip : strips, per_band = by_columns ? strips : per_strip;
    const int64_t stride = by_columns ? matrix.inner_stride : matrix.row_stride;
    const int64_t extent = per_band * (by_columns ? LANES : length);
    auto place = [&](int64_t band, int64_t index) {
        return Place{region.group, region.first_strip + (by_columns ? index : band),
                     region.first_column + (by_columns ? band : index) * length};
    };
    Floats tile[WIDE_TILE];
    for (int64_t band = 0; band < bands; band++) {
        const float* line = matrix.at(place(band + 1, 0));
        for (int64_t index = 0, offset = 0; index < per_band; index++) {
            // Tiles read many distant lines a little at a time, which the hardware does not foresee. So each fetches
            // its share of the next band, line by line.
            for (int64_t k = 0; k < length * LANES; k += CACHE_LINE) {
                __builtin_prefetch(line + offset);
                if ((offset += CACHE_LINE) >= extent) offset = 0, line += stride;
            }
            read_tile(matrix, place(band, index), length, tile);
            visit(place(band, index), tile);
        }
    }
}

// Calls `work(region)` for regions that cover the matrix. Each thread gets whole bands.
template <typename Work>
void for_regions(const Matrix& matrix, int64_t length, int threads, Work work) {
    const int64_t bands = matrix.is_column_major() ? ceil_div(matrix.inner, length) : matrix.strips();
    in_parallel(matrix.groups * bands, threads, [&](int64_t begin, int64_t end) {
        for (int64_t group = begin / bands; group * bands < end; group++) {
            const int64_t first = std::max<int64_t>(begin - group * bands, 0),
                          last = std::min(end - group * bands, bands);
            work(matrix.is_column_major() ? Region{group, 0, matrix.strips(), first * length, last * length}
                                          : Region{group, first, last, 0, matrix.inner});
        }
    });
}

inline Floats amax_of(const Floats* values, int64_t count) {
    Floats found = {};
    for (int64_t k = 0; k < count; k++) found = raise(found, values[k]);
    return found;
}

// Of a matrix whose rows or columns are dense, which needs no tiles. Each lane has that of a part of the region.
inline Floats amax_of_lines(const Matrix& matrix, const Region& region) {
    const int64_t rows = std::min(region.end_strip * LANES, matrix.rows) - region.first_strip * LANES;
    const int64_t columns = std::min(region.end_column, matrix.inner) - region.first_column;
    const bool by_columns = matrix.is_column_major();
    const int64_t lines = by_columns ? columns : rows, extent = by_columns ? rows : columns;
    const float* line = matrix.at({region.group, region.first_strip, region.first_column});
    Floats found = {};
    for (int64_t i = 0; i < lines; i++, line += by_columns ? matrix.inner_stride : matrix.row_stride) {
        int64_t k = 0;
        for (; k + LANES < extent; k += LANES) found = raise(found, load(line + k, LANES));
        found = raise(found, load(line + k, extent - k));
    }
    return found;
}
