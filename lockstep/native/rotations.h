// precision/rotations.py, on the rows of a tile.
#pragma once

#include "tiles.h"

constexpr int64_t FIXED_ROTATION = 16, RANDOM_ROTATION = WIDE_TILE;  // how many values are rotated together

// Rotates each 16 values of each row. It adds in the order of a matmul: butterflies would round otherwise.
inline void hadamard(Floats* tile, int64_t length) {
    constexpr float SIGNS[16] = {1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1};
    for (Floats* values = tile; values < tile + length; values += 16) {
        Floats sums[16] = {};
#pragma GCC unroll 16
        for (int row = 0; row < 16; row++) {
            const Floats term = values[row] * (SIGNS[row] / 4);
#pragma GCC unroll 16
            for (int column = 0; column < 16; column++) sums[column] += __builtin_parity(row & column) ? -term : term;
        }
#pragma GCC unroll 16
        for (int column = 0; column < 16; column++) values[column] = sums[column];
    }
}

// The rounds of butterflies that mix COUNT values, STRIDE apart. They stay in registers meanwhile.
template <int COUNT, int STRIDE>
[[gnu::always_inline]] inline void butterflies(Floats* tile, const float* factors = nullptr) {
    for (int start = 0; start < RANDOM_ROTATION; start += COUNT * STRIDE)
        for (int first = start; first < start + STRIDE; first++) {
            Floats values[COUNT];
#pragma GCC unroll 8
            for (int i = 0; i < COUNT; i++)
                values[i] = STRIDE == 1 ? tile[first + i] * factors[first + i] : tile[first + i * STRIDE];
#pragma GCC unroll 3
            for (int apart = 1; apart < COUNT; apart *= 2)
#pragma GCC unroll 8
                for (int i = 0; i < COUNT; i++) {
                    if (i & apart) continue;
                    const Floats even = values[i], odd = values[i + apart];
                    values[i] = even + odd;
                    values[i + apart] = even - odd;
                }
#pragma GCC unroll 8
            for (int i = 0; i < COUNT; i++) tile[first + i * STRIDE] = values[i];
        }
}

// `factors` are the random signs, over the root of their number.
inline void random_hadamard(Floats* tile, const float* factors) {
    butterflies<8, 1>(tile, factors);
    butterflies<4, 8>(tile);
    butterflies<4, 32>(tile);
}
