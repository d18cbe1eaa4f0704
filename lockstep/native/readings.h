// What a cast does to an operand: `_damage` of precision/arithmetic.py, in one pass.
#pragma once

#include "cast.h"

constexpr int READINGS = 5;      // the amax, the scale, the saturated and flushed shares, and signal over noise
constexpr float EXACT_DB = 200;  // stands for no noise at all

inline void read(Operand& operand, float* readings) {
    enum { NONZERO, SATURATED, KEPT, SIGNAL, NOISE, SUMS };
    const float amax = operand.find_tensor_amax();
    const float lowest = operand.cast.format.lowest * (1 + 0x1p-20);
    const float largest = operand.cast.format.largest * (1 + 0x1p-20);
    const bool has_overflowed = operand.has_overflowed();
    double totals[SUMS] = {};
    Floats most_inverse = {};
    std::mutex adding;
    operand.for_all_regions([&](const Region& region) {
        Floats of_tile[SUMS] = {}, most = {};
        double of_region[SUMS][LANES] = {};
        auto count = [](auto condition) { return condition ? all(1) : Floats{}; };
        auto measure = [&](Floats exact, Floats codes, const Scales& scales) {
            const Floats inverse = has_overflowed ? all(NAN) : scales.inverse, rounded = codes * inverse;
            const Floats size = raise(Floats{}, exact), signal = size / amax, noise = (rounded - exact) / amax;
            most = raise(most, inverse);
            of_tile[NONZERO] += count(size > 0);
            of_tile[SATURATED] += count(((exact > inverse * largest) | (exact < inverse * lowest)) & (inverse > 0));
            of_tile[KEPT] += count(raise(Floats{}, rounded) > 0);
            of_tile[SIGNAL] += signal * signal;
            of_tile[NOISE] += noise * noise;
            return codes;
        };
        operand.quantize(region, measure, [&](Place, const Floats*) {
            for (int sum = 0; sum < SUMS; sum++) {
                for (int lane = 0; lane < LANES; lane++) of_region[sum][lane] += of_tile[sum][lane];
                of_tile[sum] = Floats{};
            }
        });
        const std::lock_guard<std::mutex> alone(adding);
        most_inverse = amax_of_lanes(raise(most_inverse, most));
        for (int sum = 0; sum < SUMS; sum++)
            totals[sum] = std::accumulate(of_region[sum], of_region[sum] + LANES, totals[sum]);
    });
    const double nonzero = std::max(totals[NONZERO], 1.0);
    const float scale = 1 / most_inverse[0], decibels = 10 * std::log10(totals[SIGNAL] / totals[NOISE]);
    readings[0] = operand.amax;
    readings[1] = std::isinf(scale) ? 1 : scale;
    readings[2] = totals[SATURATED] / nonzero;
    readings[3] = (totals[NONZERO] - totals[KEPT]) / nonzero;
    readings[4] = amax == 0 || decibels > EXACT_DB ? EXACT_DB : decibels;
}
