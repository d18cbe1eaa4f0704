// The product of two packed operands, added up in fp32.
//
// A word holds one fp32 value or two bf16 ones, and a step is one word of each row. An operand is laid out as
// [groups][panels][steps][strips of a panel][lanes], so that the innermost loop reads both from start to end.
#pragma once

#include <exception>

#include "cast.h"

#ifdef __AVX512BF16__
constexpr bool HAS_BF16 = true;
#else
constexpr bool HAS_BF16 = false;
#endif

// The sums that stay in registers are ROWS rows of the result, by the PANEL strips of a panel of the right operand.
constexpr int64_t ROWS = LANES / 2, PANEL = LANES == 16 ? 2 : 3;
// A task's parts of the operands and of the result fit into the second-level cache together.
constexpr int64_t TASK_ROWS = 128, TASK_COLUMNS = 256, TASK_STEPS = 256;
constexpr int64_t AHEAD = 16;  // steps, by which the operands are fetched from that cache before their use
constexpr int64_t PARALLEL_PRODUCTS = 1 << 20;  // fewer are not worth a second thread

// ATen's wrappers of oneDNN's bf16 micro-kernel, which runs on AMX. Null where our own code multiplies.
struct OneDnn {
    void (*brgemm)(int64_t m, int64_t n, int64_t k, int64_t lda, int64_t ldb, int64_t ldc, bool add, const void* a,
                   const void* b, float* c, bool b_is_packed);
    void (*release)(bool b_is_packed);
};

struct Packed {
    Floats* words;
    int64_t panel, panels, steps;

    Floats* at(int64_t group, int64_t strip, int64_t step) const {
        return words + ((group * panels + strip / panel) * steps + step) * panel + strip % panel;
    }
};

// Where the sums over some of the steps go. Those of the last steps complete the result, and scale it.
struct Output {
    float* data;
    int64_t rows, columns;
    bool adds;
    float scale;

    [[gnu::always_inline]] void put(int64_t row, int64_t column, Floats sums) const {
        if (row >= rows) return;
        float* to = data + row * columns + column;
        store(to, (adds ? load(to, columns - column) + sums : sums) * scale, columns - column);
    }
};

struct Task {
    int64_t group, first_strip, end_strip, first_panel, end_panel, first_step, steps;
};

template <bool BF16>
inline Floats accumulate(Floats sum, Floats a, Floats b) {
#ifdef __AVX512BF16__
    if constexpr (BF16) return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
    return multiply_add(a, b, sum);
}

template <bool BF16, int STRIPS>
void multiply_tile(const float* a, const Floats* b, int64_t steps, const Output out, int64_t row, int64_t column) {
    Floats sums[ROWS][STRIPS] = {};
    for (int64_t step = 0; step < steps; step++, a += LANES, b += PANEL) {
        __builtin_prefetch(a + AHEAD * LANES);
        for (int j = 0; j < STRIPS; j++) __builtin_prefetch(b + AHEAD * PANEL + j);
#pragma GCC unroll 8
        for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
            for (int j = 0; j < STRIPS; j++) sums[i][j] = accumulate<BF16>(sums[i][j], all(a[i]), b[j]);
    }
#pragma GCC unroll 8
    for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
        for (int j = 0; j < STRIPS; j++) out.put(row + i, column + j * LANES, sums[i][j]);
}

template <bool BF16>
void multiply_task(const Packed& a, const Packed& b, const Task& task, const Output& out) {
    for (int64_t row = task.first_strip * LANES; row < std::min(task.end_strip * LANES, out.rows); row += ROWS) {
        const float* left = (const float*)a.at(task.group, row / LANES, task.first_step) + row % LANES;
        const Floats* right = b.at(task.group, task.first_panel * PANEL, task.first_step);
        for (int64_t panel = task.first_panel; panel < task.end_panel; panel++, right += b.steps * PANEL) {
            const int64_t column = panel * PANEL * LANES, strips = ceil_div(out.columns - column, LANES);
            auto tile = strips >= PANEL ? multiply_tile<BF16, PANEL>
                        : strips == 2   ? multiply_tile<BF16, 2>
                                        : multiply_tile<BF16, 1>;
            tile(left, right, task.steps, out, row, column);
        }
    }
}

// oneDNN takes our panels as they are, and the left operand row by row.
inline void multiply_task(const OneDnn& library, const Packed& a, const Packed& b, Task task, const Output& out) {
    Floats left[TASK_ROWS][TASK_STEPS / LANES], sums[TASK_ROWS][PANEL];
    const int64_t rows = (task.end_strip - task.first_strip) * LANES;
    for (int64_t row = 0; row < rows; row += LANES)
        for (int64_t step = 0; step < task.steps; step += LANES) {
            Floats square[LANES];
            std::copy_n(a.at(task.group, task.first_strip + row / LANES, task.first_step + step), LANES, square);
            transpose(square);
            for (int i = 0; i < LANES; i++) left[row + i][step / LANES] = square[i];
        }
    for (int64_t panel = task.first_panel; panel < task.end_panel; panel++) {
        const int64_t strips = std::min(PANEL, ceil_div(out.columns, LANES) - panel * PANEL);
        try {
            library.brgemm(rows, strips * LANES, 2 * task.steps, 2 * TASK_STEPS, PANEL * LANES, PANEL * LANES, false,
                           left, b.at(task.group, panel * PANEL, task.first_step), (float*)sums, true);
        } catch (const std::exception&) {  // the user has switched oneDNN off
            task.first_panel = panel;
            return multiply_task<true>(a, b, task, out);
        }
        for (int64_t row = 0; row < rows; row++)
            for (int64_t j = 0; j < strips; j++)
                out.put(task.first_strip * LANES + row, (panel * PANEL + j) * LANES, sums[row][j]);
    }
}

// Threads divide the result and never a sum, so that their number changes no bit.
inline void multiply(const Packed& a, const Packed& b, bool bf16, int64_t groups, const Output& whole, OneDnn library,
                     int threads) {
    if (groups * whole.rows * whole.columns * a.steps < PARALLEL_PRODUCTS) threads = 1;
    const int64_t across = ceil_div(b.panels, TASK_COLUMNS / (PANEL * LANES));
    const int64_t down = std::min(a.panels, ceil_div(ceil_div(a.panels, TASK_ROWS / LANES), threads) * threads);
    in_parallel(groups * across * down, threads, [&](int64_t begin, int64_t end) {
        for (int64_t index = begin; index < end; index++) {
            const int64_t group = index / (across * down), x = index / down % across, y = index % down;
            for (int64_t step = 0; step < a.steps; step += TASK_STEPS) {
                const Task task = {group,
                                   a.panels * y / down,
                                   a.panels * (y + 1) / down,
                                   b.panels * x / across,
                                   b.panels * (x + 1) / across,
                                   step,
                                   std::min(TASK_STEPS, a.steps - step)};
                const Output out = {whole.data + group * whole.rows * whole.columns, whole.rows, whole.columns,
                                    step > 0, step + TASK_STEPS < a.steps ? 1 : whole.scale};
                if (!bf16) multiply_task<false>(a, b, task, out);
                else if (library.brgemm) multiply_task(library, a, b, task, out);
                else multiply_task<true>(a, b, task, out);
            }
        }
        if (library.brgemm) library.release(true);
    });
}
