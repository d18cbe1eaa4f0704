// Vectors of 16 floats under AVX-512 and of 8 under AVX2, and loops on torch's threads.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <new>

#ifdef __AVX512F__
constexpr int64_t LANES = 16;
#else
constexpr int64_t LANES = 8;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));  // a cast between the two keeps the bits

inline int64_t ceil_div(int64_t size, int64_t part) { return (size + part - 1) / part; }

// As in torch's clamp, a NaN in `values` stays.
inline Floats at_least(Floats values, Floats bound) { return bound > values ? bound : values; }
inline Floats at_most(Floats values, Floats bound) { return bound < values ? bound : values; }

inline Floats magnitude(Floats values) { return (Floats)((Words)values & 0x7FFFFFFF); }

// The larger of an amax and a magnitude. They are compared as integers, among which NaN is the largest.
inline Floats raise(Floats amax, Floats values) {
    Words before = (Words)amax, size = (Words)magnitude(values);
    return (Floats)(before > size ? before : size);
}

inline Floats amax_of_lanes(Floats values) {
    Words sizes = (Words)values;
    uint32_t most = 0;
    for (int lane = 0; lane < LANES; lane++) most = std::max(most, uint32_t(sizes[lane]));
    return (Floats)(Words{} + most);
}

// In every lane. It adds the second half to the first, until one lane is left.
inline Floats sum_of_lanes(Floats values) {
    for (int half = LANES / 2; half; half /= 2)
        for (int lane = 0; lane < half; lane++) values[lane] += values[lane + half];
    return Floats{} + values[0];
}

// `load` and `store` touch only the first `count` lanes, which may be fewer than none or more than all.
// `interleave` makes a0 b0 a1 b1 ... of two vectors.
#ifdef __AVX512F__
inline Floats all(float value) { return _mm512_set1_ps(value); }
inline __mmask16 first_lanes(int64_t count) { return (1u << std::clamp<int64_t>(count, 0, LANES)) - 1; }
inline Floats load(const float* from, int64_t count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
inline void store(float* to, Floats values, int64_t count) { _mm512_mask_storeu_ps(to, first_lanes(count), values); }
inline Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
constexpr Words LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

inline void interleave(Floats a, Floats b, Floats* both) {
    Words low = LANE / 2 + LANE % 2 * 16;
    both[0] = _mm512_permutex2var_ps(a, (__m512i)low, b);
    both[1] = _mm512_permutex2var_ps(a, (__m512i)(low + 8), b);
}
#else
constexpr Words LANE = {0, 1, 2, 3, 4, 5, 6, 7};
inline Floats all(float value) { return _mm256_set1_ps(value); }
inline __m256i first_lanes(int64_t count) { return (__m256i)(LANE < uint32_t(std::max<int64_t>(count, 0))); }
inline Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

inline Floats load(const float* from, int64_t count) {
    return count >= LANES ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, first_lanes(count));
}

inline void store(float* to, Floats values, int64_t count) {
    count >= LANES ? _mm256_storeu_ps(to, values) : _mm256_maskstore_ps(to, first_lanes(count), values);
}

inline void interleave(Floats a, Floats b, Floats* both) {
    Floats low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    both[0] = _mm256_permute2f128_ps(low, high, 0x20);
    both[1] = _mm256_permute2f128_ps(low, high, 0x31);
}
#endif

// Each round of perfect shuffles moves one bit of the row's number into the column's.
[[gnu::always_inline]] inline void transpose(Floats (&square)[LANES]) {
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
        Floats next[LANES];
#pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; i++) interleave(square[i], square[i + LANES / 2], next + 2 * i);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
}

// Calls `work(begin, end)` for each thread's share of `count` tasks. torch's threads are OpenMP's.
template <typename Work>
void in_parallel(int64_t count, int threads, Work work) {
    if (threads < 2 || count < 2) return work(0, count);
#pragma omp parallel for num_threads(threads)
    for (int share = 0; share < threads; share++) work(count * share / threads, count * (share + 1) / threads);
}

// The same for work that allocates. False if memory ran out, since no exception may leave a thread.
template <typename Work>
bool within_memory(int64_t count, int threads, Work work) {
    std::atomic<bool> fitted = true;
    in_parallel(count, threads, [&](int64_t begin, int64_t end) {
        try {
            work(begin, end);
        } catch (const std::bad_alloc&) {
            fitted = false;
        }
    });
    return fitted;
}
