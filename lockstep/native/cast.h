// precision/'s casts, scales, formats and noise, operation for operation, so that every rounding is the same.
#pragma once

#include <cfloat>
#include <cmath>
#include <mutex>
#include <numeric>
#include <vector>

#include "rotations.h"
#include "tiles.h"

constexpr int64_t PARALLEL_VALUES = 1 << 15;  // fewer are not worth a second thread

enum Rule {
    DELAYED, EXACT, ABSMAX, FULL_RANGE,                   // any scale
    POWER_OF_TWO, MX_CEIL, MX_FLOOR,                      // a power of two
    TWO_LEVEL, FOUR_OVER_SIX, FOUR_OVER_SIX_MSE, MS_EDEN  // the tensor's scale, and an E4M3 factor for each block
};
constexpr int64_t SMALL_BLOCK = 16;  // the width of the blocks under the rules that read all their values
constexpr float ROOMY_FACTOR = 256;
constexpr double EDEN_MARGIN = 17.0 / 16 * 0.93;
constexpr uint32_t OPERAND = 0x1B873593, ELEMENT = 0x61C88647, SIGNS = 6;  // stochastic.py's
constexpr float NO_HISTORY = 0;  // as a delayed scale

inline Floats floor_power_of_two(Floats values) { return (Floats)((Words)values & 0x7F800000); }

struct Format {
    float lowest, largest, smallest_normal, epsilon;

    Floats round(Floats values, const Floats* noise = nullptr) const {
        values = at_most(at_least(values, all(lowest)), all(largest));
        Floats binade = at_least(floor_power_of_two(values), all(smallest_normal));
        if (noise) values += *noise * (binade * epsilon);
        Floats offset = binade * (0x1.8p23f * epsilon);
        return (values + offset) - offset;
    }
};

constexpr Format E4M3 = {-448, 448, 0x1p-6, 0x1p-3};

struct Cast {
    Format format;
    int32_t height, width;  // of a block; 0 is a whole axis
    int32_t rule, rotation, stochastic;
    int32_t number, noise_is_transposed;

    bool has_one_scale() const { return !height && !width; }
    bool has_two_levels() const { return rule >= TWO_LEVEL; }
    bool compares() const { return rule == FOUR_OVER_SIX || rule == FOUR_OVER_SIX_MSE; }
    double target() const { return rule == MS_EDEN ? format.largest / EDEN_MARGIN : format.largest; }  // of an amax
};

template <typename Word>
Word hash(Word value) {
    value = (value ^ (value >> 16)) * 0x21F0AAAD;
    value = (value ^ (value >> 15)) * 0x735A2D97;
    return value ^ (value >> 15);
}

// The scales of LANES blocks.
struct Scales {
    Floats scale, inverse;
    Floats factor;  // the inverse, without that of the whole tensor's scale
};

// Those of LANES blocks under four-over-six, with the amax at six and at four.
struct Errors {
    Floats six, four;
};

// One member's operand of one matmul.
class Operand {
  public:
    const Matrix matrix;
    const Cast cast;
    float amax = 0;                                    // known once all is quantised, as are the next two
    float least_inverse = INFINITY, most_inverse = 0;  // of the blocks that hold anything but zeros

    // A rule that needs more than a tile's own amax makes this read the matrix once beforehand.
    Operand(const Matrix& matrix, const Cast& cast, float delayed_scale, int64_t key, int threads)
        : matrix(matrix),
          cast(cast),
          delayed_scale(delayed_scale),
          seed(hash(uint32_t(key) + uint32_t(cast.number) * OPERAND)),
          threads(matrix.groups * matrix.rows * matrix.inner < PARALLEL_VALUES ? 1 : threads) {
        const bool is_local = cast.height == 1 && cast.width && WIDE_TILE % cast.width == 0;
        length = std::max<int64_t>({TILE, is_local ? cast.width : 0, cast.rotation});
        run = std::gcd<int64_t>(cast.width, length);
        if (cast.rotation == RANDOM_ROTATION) draw_signs(key);
        if (!is_local && !cast.has_one_scale()) find_block_amaxes();
        else if (cast.has_two_levels() || (cast.has_one_scale() && cast.rule != DELAYED)) find_tensor_amax();
        const float target = (cast.rule == TWO_LEVEL ? E4M3.largest : ROOMY_FACTOR) * cast.target();
        const float wanted = at_most(target / tensor_amax, all(FLT_MAX))[0];
        tensor_scale = tensor_amax[0] == 0 || wanted == 0 ? 1 : wanted;
        if (cast.compares() && !is_local) find_square_errors();
    }

    // With the zeros that fill up the last rotation.
    int64_t columns() const {
        return cast.rotation ? ceil_div(matrix.inner, cast.rotation) * cast.rotation : matrix.inner;
    }

    int64_t size() const { return matrix.groups * matrix.rows * columns(); }

    // Whether bf16 holds every code times its block's `factor`.
    bool fits_bf16() const {
        if (cast.has_one_scale()) return cast.format.epsilon >= 0x1p-7f;
        if (cast.rule < POWER_OF_TWO) return false;
        return cast.format.epsilon >= (cast.has_two_levels() ? 0x1p-3f : 0x1p-7f);
    }

    // What `factor` leaves out of the inverse scales.
    float tensor_inverse() const {
        if (cast.has_one_scale()) return scales_for(tensor_amax).inverse[0];
        return cast.has_two_levels() ? 1 / tensor_scale : 1;
    }

    // Whether its one scale must be NaN, since rounding saturates. The scales of blocks show that themselves.
    bool has_overflowed() const { return cast.has_one_scale() && !(amax <= FLT_MAX && tensor_amax[0] <= FLT_MAX); }

    // Calls `emit(place, values)` for every TILE vectors of a region, each of which is `decode(exact, codes, scales)`.
    template <typename Decode, typename Emit>
    void quantize(const Region& region, Decode decode, Emit emit) {
        Floats seen = {}, least = all(INFINITY), most = {};
        const int64_t end = columns();
        const Scales shared = scales_for(tensor_amax);
        for_tiles(matrix, region, length, [&](Place at, Floats* tile) {
            const Floats own = amax_of(tile, length);
            seen = raise(seen, own);
            rotate(tile);
            Floats noise[WIDE_TILE];
            if (cast.stochastic) draw(at.strip, at.column, length, noise);
            Scales corrected[RANDOM_ROTATION / SMALL_BLOCK];
            if (cast.rule == MS_EDEN) ms_eden(at, tile, corrected);
            for (int64_t first = 0; first < length; first += run) {
                const Floats block = block_amax(at, first, tile, own);
                const Scales scales = cast.has_one_scale()   ? shared
                                      : cast.rule == MS_EDEN ? corrected[first / SMALL_BLOCK]
                                      : cast.compares()      ? four_over_six(at, first, tile, block)
                                                             : scales_for(block);
                least = (block > 0) & (scales.inverse > 0) ? at_most(least, scales.inverse) : least;
                most = block > 0 ? at_least(most, scales.inverse) : most;
                round_run(tile + first, scales, cast.stochastic ? noise + first : nullptr, decode);
            }
            for (int64_t k = 0; k < length && at.column + k < end; k += TILE)
                emit(Place{at.group, at.strip, at.column + k}, tile + k);
        });
        const std::lock_guard<std::mutex> alone(totals);
        amax = amax_of_lanes(raise(seen, all(amax)))[0];
        for (int lane = 0; lane < LANES; lane++) {
            least_inverse = std::min(least_inverse, float(least[lane]));
            most_inverse = std::max(most_inverse, float(most[lane]));
        }
    }

    template <typename Work>
    void for_all_regions(Work work) const {
        for_regions(matrix, length, threads, work);
    }

    // After any rotation.
    float find_tensor_amax() {
        for_all_regions([&](const Region& region) {
            Floats found = {};
            if (!cast.rotation && (matrix.row_stride == 1 || matrix.inner_stride == 1))
                found = amax_of_lines(matrix, region);
            else
                for_tiles(matrix, region, length, [&](Place, Floats* tile) {
                    rotate(tile);
                    found = raise(found, amax_of(tile, length));
                });
            const std::lock_guard<std::mutex> alone(totals);
            tensor_amax = amax_of_lanes(raise(tensor_amax, found));
        });
        return tensor_amax[0];
    }

  private:
    const float delayed_scale;
    const uint32_t seed;
    const int threads;
    std::mutex totals;  // guards what the threads find together
    int64_t length;     // of a tile
    int64_t run;        // the length of the parts of a tile, each of which lies within one block
    Floats tensor_amax = {};
    float tensor_scale;
    std::vector<Floats> amaxes;  // for each run, that of its block; empty if a tile holds whole blocks
    std::vector<Errors> errors;  // likewise, under four-over-six
    float signs[RANDOM_ROTATION];

    void rotate(Floats* tile) const {
        if (cast.rotation == FIXED_ROTATION) hadamard(tile, length);
        if (cast.rotation == RANDOM_ROTATION) random_hadamard(tile, signs);
    }

    int64_t runs() const { return ceil_div(matrix.inner, length) * length / run; }
    int64_t slot(Place at, int64_t offset) const {
        return (at.group * matrix.strips() + at.strip) * runs() + (at.column + offset) / run;
    }

    // Of the block to which a run belongs, given `own`, that of the whole tile before any rotation.
    Floats block_amax(Place at, int64_t first, const Floats* tile, Floats own) const {
        if (!amaxes.empty()) return amaxes[slot(at, first)];
        return cast.has_one_scale() || (run == length && !cast.rotation) ? own : amax_of(tile + first, run);
    }

    template <typename Decode>
    void round_run(Floats* values, const Scales scales, const Floats* noise, Decode decode) const {
        const Format format = cast.format;
        auto round = [&](Floats& value, const Floats* own) {
            value = decode(value, format.round(value * scales.scale, own), scales);
        };
        if (noise)
            for (int64_t k = 0; k < run; k++) round(values[k], noise + k);
        else
            for (int64_t k = 0; k < run; k++) round(values[k], nullptr);
    }

    void find_block_amaxes() {
        const int64_t count = runs(), strips = matrix.strips();
        amaxes.resize(matrix.groups * strips * count);
        for_all_regions([&](const Region& region) {
            for_tiles(matrix, region, length, [&](Place at, Floats* tile) {
                rotate(tile);
                for (int64_t first = 0; first < length; first += run)
                    amaxes[slot(at, first)] = amax_of(tile + first, run);
            });
        });
        const int64_t wide = cast.width ? cast.width / run : count, high = cast.height ? cast.height : matrix.rows;
        for (int64_t group = 0; group < matrix.groups; group++)
            for (int64_t top = 0; top < strips * LANES; top += high == 1 ? LANES : high)
                for (int64_t left = 0; left < count; left += wide)
                    share_amax(&amaxes[group * strips * count], top, high, left, std::min(left + wide, count));
        for (Floats each : amaxes) tensor_amax = raise(tensor_amax, each);
        tensor_amax = amax_of_lanes(tensor_amax);
    }

    // Gives all runs of a block their common amax. Blocks of one row are done a strip at a time.
    void share_amax(Floats* table, int64_t top, int64_t high, int64_t left, int64_t right) const {
        const int64_t count = runs(), bottom = std::min(top + (high == 1 ? LANES : high), matrix.strips() * LANES);
        auto for_runs = [&](auto visit) {
            for (int64_t strip = top / LANES; strip * LANES < bottom; strip++) {
                auto inside = LANE + uint32_t(strip * LANES - top) < uint32_t(bottom - top);
                for (int64_t index = left; index < right; index++) visit(table[strip * count + index], inside);
            }
        };
        Floats found = {};
        for_runs([&](Floats own, auto inside) { found = inside ? raise(found, own) : found; });
        if (high > 1) found = amax_of_lanes(found);
        for_runs([&](Floats& own, auto inside) { own = inside ? found : own; });
    }

    Scales scales_for(Floats amax) const {
        const float largest = cast.format.largest;
        Floats scale, inverse, factor;
        if (cast.has_two_levels()) return checked(of_factors(factor_for(amax)), amax);
        if (cast.rule == ABSMAX || cast.rule == FULL_RANGE) {
            const float target = cast.rule == ABSMAX ? largest : (largest - cast.format.lowest) / 2;
            factor = inverse = at_least(amax / target, all(1e-12f));
            scale = 1 / inverse;
        } else if (cast.rule == MX_CEIL) {
            Floats needed = at_least(amax / largest, all(FLT_MIN)), below = floor_power_of_two(needed);
            factor = inverse = below < needed ? 2 * below : below;
            scale = 1 / inverse;
        } else if (cast.rule == MX_FLOOR) {
            factor = inverse = at_least(floor_power_of_two(amax) / floor_power_of_two(all(largest)), all(FLT_MIN));
            scale = 1 / inverse;
        } else {
            scale = cast.rule == DELAYED ? all(delayed_scale) : largest / at_least(amax, all(1e-12f));
            if (cast.rule == POWER_OF_TWO) scale = floor_power_of_two(scale);
            factor = inverse = 1 / scale;
        }
        return checked({scale, inverse, factor}, amax);
    }

    // Rounding saturates, so the scales of a block that has overflowed must show it.
    Scales checked(const Scales& of, Floats amax) const {
        if (cast.has_one_scale()) return {of.scale, of.inverse, all(1)};
        return {of.scale, amax <= FLT_MAX ? of.inverse : all(NAN), amax <= FLT_MAX ? of.factor : all(NAN)};
    }

    Floats factor_for(Floats amax) const { return E4M3.round(amax * (tensor_scale * float(1 / cast.target()))); }

    Scales of_factors(Floats factor) const {
        const Floats inverse = factor * (1 / tensor_scale);
        return {at_most(1 / inverse, all(FLT_MAX)), inverse, factor};
    }

    Scales candidate(Floats amax, float stretch) const {
        return of_factors(E4M3.round(amax / cast.format.largest * tensor_scale * stretch));
    }

    Errors errors_of(const Floats* values, const Scales& six, const Scales& four) const {
        const Format format = cast.format;
        const bool squared = cast.rule == FOUR_OVER_SIX_MSE;
        auto error = [&](Floats value, const Scales& scales) {
            const Floats code = format.round(value * scales.scale);
            const Floats difference = code * scales.factor * tensor_amax / (ROOMY_FACTOR * format.largest) - value;
            return squared ? difference * difference : magnitude(difference);
        };
        Errors sums = {};
        for (int k = 0; k < SMALL_BLOCK; k++) {
            sums.six += error(values[k], six);
            sums.four += error(values[k], four);
        }
        return sums;
    }

    Scales four_over_six(Place at, int64_t first, const Floats* tile, Floats amax) const {
        const Scales six = candidate(amax, 1), four = candidate(amax, 1.5);
        const Errors of = errors.empty() ? errors_of(tile + first, six, four) : errors[slot(at, first)];
        auto better = [&](Floats Scales::*part) { return of.four < of.six ? four.*part : six.*part; };
        return checked({better(&Scales::scale), better(&Scales::inverse), better(&Scales::factor)}, amax);
    }

    // Gives all rows of a square block their common errors.
    void find_square_errors() {
        errors.resize(amaxes.size());
        for_all_regions([&](const Region& region) {
            for_tiles(matrix, region, length, [&](Place at, Floats* tile) {
                rotate(tile);
                for (int64_t first = 0; first < length; first += run) {
                    const Floats amax = amaxes[slot(at, first)];
                    errors[slot(at, first)] = errors_of(tile + first, candidate(amax, 1), candidate(amax, 1.5));
                }
            });
        });
        const int64_t count = runs(), strips = matrix.strips(), high = SMALL_BLOCK / LANES;
        for (int64_t group = 0; group < matrix.groups; group++)
            for (int64_t top = 0; top < strips; top += high)
                for (int64_t index = 0; index < count; index++) {
                    Errors* upper = &errors[(group * strips + top) * count + index];
                    Errors* lower = high == 2 && top + 1 < strips ? upper + count : nullptr;
                    for (Floats Errors::*part : {&Errors::six, &Errors::four})
                        upper->*part = sum_of_lanes(lower ? upper->*part + lower->*part : upper->*part);
                    if (lower) *lower = *upper;
                }
    }

    // The scales of a tile's blocks. It holds one rotated run of each row.
    void ms_eden(Place at, const Floats* tile, Scales* scales) const {
        constexpr int BLOCKS = RANDOM_ROTATION / SMALL_BLOCK;
        const Format format = cast.format;
        Floats amax[BLOCKS], noise[std::max<int64_t>(BLOCKS, LANES)], exact = {}, rounded = {};
        for (int block = 0; block < BLOCKS; block++) {
            amax[block] = amax_of(tile + block * SMALL_BLOCK, SMALL_BLOCK);
            const Floats factor = factor_for(amax[block]);
            scales[block] = of_factors(factor == 0 ? all(1) : factor);
        }
        for (int block = 0; block < BLOCKS; block++) {
            Floats with_itself = {}, with_code = {};
            for (int k = 0; k < SMALL_BLOCK; k++) {
                const Floats scaled = tile[block * SMALL_BLOCK + k] * scales[block].scale;
                with_itself += scaled * scaled;
                with_code += scaled * format.round(scaled);
            }
            const Floats weight = scales[block].factor * scales[block].factor;
            exact += with_itself * weight;
            rounded += with_code * weight;
        }
        const Floats correction = rounded == 0 ? all(1) : exact / rounded;
        draw(at.strip, at.column / SMALL_BLOCK, BLOCKS, noise);
        for (int block = 0; block < BLOCKS; block++) {
            const Floats factor = E4M3.round(scales[block].factor * correction, noise + block);
            scales[block] = checked({scales[block].scale, factor * (1 / tensor_scale), factor}, amax[block]);
        }
    }

    // The fraction of a row's draw plus a column's is added up in the mantissa of a float between 1 and 2.
    // It fills a whole number of LANES vectors.
    void draw(int64_t strip, int64_t column, int64_t count, Floats* noise) const {
        auto draws = [&](int64_t first) { return hash(seed + (LANE + uint32_t(first)) * ELEMENT) >> 16 << 7; };
        const Words of_rows = draws(strip * LANES + (cast.noise_is_transposed ? matrix.inner : 0));
        for (int64_t k = 0; k < count; k += LANES) {
            uint32_t of_columns[LANES];
            const Words drawn = draws(column + k + (cast.noise_is_transposed ? 0 : matrix.rows));
            std::memcpy(of_columns, &drawn, sizeof drawn);
            for (int i = 0; i < LANES; i++)
                noise[k + i] = (Floats)(((of_rows + of_columns[i]) & 0x7FFFFF) | 0x3F800000) - (1.5f - 0x1p-17f);
        }
    }

    void draw_signs(int64_t key) {
        const uint32_t own_seed = hash(uint32_t(key) + SIGNS * OPERAND);
        const float size = 1 / std::sqrt(double(RANDOM_ROTATION));
        for (uint32_t k = 0; k < RANDOM_ROTATION; k++) signs[k] = hash(own_seed + k * ELEMENT) >> 31 ? -size : size;
    }
};
