// The product of packed operands, added up in fp32.
//
// A word holds one fp32 value or two bf16 ones, and a step is one word of each row. An operand is laid out as
// [panels][steps][strips of a panel][lanes], so that the innermost loop reads it from start to end. A panel of the left
// operand is one strip.
#pragma once

#include <exception>

#include "vectors.h"

#ifdef __AVX512BF16__
constexpr bool HAS_BF16 = true;
#else
constexpr bool HAS_BF16 = false;
#endif

// The sums that stay in registers are ROWS rows of the result, by the PANEL strips of a panel of the right operand.
constexpr int64_t ROWS = LANES / 2, PANEL = LANES == 16 ? 2 : 3;
// The most that a block of the left operand has. It stays in the second-level cache, and a panel's steps in the first.
constexpr int64_t BLOCK_ROWS = 128, BLOCK_STEPS = 256;

// ATen's wrappers of oneDNN's bf16 micro-kernel, which runs on AMX. Null where our own code multiplies.
struct OneDnn {
    void (*brgemm)(int64_t m, int64_t n, int64_t k, int64_t lda, int64_t ldb, int64_t ldc, bool add, const void* a,
                   const void* b, float* c, bool b_is_packed);
    void (*release)(bool b_is_packed);
};

// A part of the result, and the sums over some of the steps. Those of the last steps complete it, and scale it.
struct Block {
    const Floats *left, *right;
    int64_t steps, panel_stride;  // from one of the right operand's panels to the next
    float* result;
    int64_t rows, columns, row_stride;
    bool adds;
    float scale;

    const Floats* panel_at(int64_t column) const { return right + column / (PANEL * LANES) * panel_stride; }
    int64_t strips_at(int64_t column) const { return std::min(PANEL, ceil_div(columns - column, LANES)); }

    [[gnu::always_inline]] void put(int64_t row, int64_t column, Floats sums) const {
        if (row >= rows) return;
        float* to = result + row * row_stride + column;
        store(to, (adds ? load(to, columns - column) + sums : sums) * scale, columns - column);
    }
};

template <bool BF16>
inline Floats accumulate(Floats sum, Floats a, Floats b) {
#ifdef __AVX512BF16__
    if constexpr (BF16) return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
    return multiply_add(a, b, sum);
}

template <bool BF16, int STRIPS>
void multiply_panel(const Block block, int64_t column) {
    const Floats* next = block.panel_at(column) + block.panel_stride;
    for (int64_t row = 0; row < block.rows; row += ROWS) {
        const float* a = (const float*)(block.left + row / LANES * block.steps) + row % LANES;
        const Floats* b = block.panel_at(column);
        // While it multiplies, it fetches its part of the result, and a share of the next panel.
        for (int i = 0; i < ROWS; i++)
            for (int j = 0; j < STRIPS; j++)
                __builtin_prefetch(block.result + (row + i) * block.row_stride + column + j * LANES, 1);
        Floats sums[ROWS][STRIPS] = {};
        for (int64_t step = 0; step < block.steps; step++, a += LANES, b += PANEL) {
            if (step % 4 == 0) __builtin_prefetch(next++, 0, 2);
#pragma GCC unroll 8
            for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
                for (int j = 0; j < STRIPS; j++) sums[i][j] = accumulate<BF16>(sums[i][j], all(a[i]), b[j]);
        }
#pragma GCC unroll 8
        for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
            for (int j = 0; j < STRIPS; j++) block.put(row + i, column + j * LANES, sums[i][j]);
    }
}

template <bool BF16>
void multiply(const Block& block, int64_t first_column = 0) {
    for (int64_t column = first_column; column < block.columns; column += PANEL * LANES) {
        if (block.strips_at(column) == PANEL) multiply_panel<BF16, PANEL>(block, column);
        else if (block.strips_at(column) == 2) multiply_panel<BF16, 2>(block, column);
        else multiply_panel<BF16, 1>(block, column);
    }
}

// oneDNN takes our panels as they are, and the left operand row by row.
inline void multiply(const Block& block, const OneDnn& library) {
    Floats left[BLOCK_ROWS][BLOCK_STEPS / LANES], sums[BLOCK_ROWS][PANEL];
    const int64_t rows = ceil_div(block.rows, LANES) * LANES;
    for (int64_t row = 0; row < rows; row += LANES)
        for (int64_t step = 0; step < block.steps; step += LANES) {
            Floats square[LANES];
            std::copy_n(block.left + row / LANES * block.steps + step, LANES, square);
            transpose(square);
            for (int i = 0; i < LANES; i++) left[row + i][step / LANES] = square[i];
        }
    for (int64_t column = 0; column < block.columns; column += PANEL * LANES) {
        const int64_t strips = block.strips_at(column);
        try {
            library.brgemm(rows, strips * LANES, 2 * block.steps, 2 * BLOCK_STEPS, PANEL * LANES, PANEL * LANES, false,
                           left, block.panel_at(column), (float*)sums, true);
        } catch (const std::exception&) {  // the user has switched oneDNN off
            return multiply<true>(block, column);
        }
        for (int64_t row = 0; row < rows; row++)
            for (int64_t j = 0; j < strips; j++) block.put(row, column + j * LANES, sums[row][j]);
    }
}
