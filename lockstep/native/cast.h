// precision/'s casts, scales, formats and noise, operation for operation, so that every rounding is the same.
#pragma once

#include <cfloat>
#include <cmath>
#include <mutex>
#include <numeric>
#include <vector>

#include "tiles.h"

constexpr int64_t PARALLEL_VALUES = 1 << 15;  // fewer are not worth a second thread

enum Rule { DELAYED, EXACT, POWER_OF_TWO, MX_CEIL, MX_FLOOR, TWO_LEVEL };
constexpr float NO_HISTORY = 0;  // as a delayed scale

inline Floats floor_power_of_two(Floats values) { return (Floats)((Words)values & 0x7F800000); }

struct Format {
    float largest, smallest_normal, epsilon;

    Floats round(Floats values, const Floats* noise = nullptr) const {
        values = at_most(at_least(values, all(-largest)), all(largest));
        Floats binade = at_least(floor_power_of_two(values), all(smallest_normal));
        if (noise) values += *noise * (binade * epsilon);
        Floats offset = binade * (0x1.8p23f * epsilon);
        return (values + offset) - offset;
    }
};

constexpr Format E4M3 = {448, 0x1p-6, 0x1p-3};

struct Cast {
    Format format;
    int32_t height, width;  // of a block; 0 is a whole axis
    int32_t rule, hadamard, stochastic;
    int32_t number, noise_is_transposed;

    bool has_one_scale() const { return !height && !width; }
};

template <typename Word>
Word hash(Word value) {
    value = (value ^ (value >> 16)) * 0x21F0AAAD;
    value = (value ^ (value >> 15)) * 0x735A2D97;
    return value ^ (value >> 15);
}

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

// The scales of LANES blocks.
struct Scales {
    Floats scale, inverse;
    Floats factor;  // the inverse, without that of the whole tensor's scale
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
          seed(hash(uint32_t(key) + uint32_t(cast.number) * 0x1B873593)),
          threads(matrix.groups * matrix.rows * matrix.inner < PARALLEL_VALUES ? 1 : threads) {
        const bool is_local = cast.height == 1 && cast.width && WIDE_TILE % cast.width == 0;
        length = is_local ? std::max<int64_t>(TILE, cast.width) : TILE;
        run = std::gcd<int64_t>(cast.width, length);
        if (!is_local && !cast.has_one_scale()) find_block_amaxes();
        else if (cast.rule == TWO_LEVEL || (cast.has_one_scale() && cast.rule != DELAYED)) find_tensor_amax();
        float wanted = at_most(E4M3.largest * cast.format.largest / tensor_amax, all(FLT_MAX))[0];
        tensor_scale = tensor_amax[0] == 0 || wanted == 0 ? 1 : wanted;
    }

    // Whether bf16 holds every code times its block's `factor`.
    bool fits_bf16() const {
        if (cast.has_one_scale()) return cast.format.epsilon >= 0x1p-7f;
        return cast.rule != EXACT && cast.format.epsilon >= (cast.rule == TWO_LEVEL ? 0x1p-3f : 0x1p-7f);
    }

    // What `factor` leaves out of the inverse scales.
    float tensor_inverse() const {
        if (cast.has_one_scale()) return scales_for(tensor_amax).inverse[0];
        return cast.rule == TWO_LEVEL ? 1 / tensor_scale : 1;
    }

    // Whether its one scale must be NaN, since rounding saturates. The scales of blocks show that themselves.
    bool has_overflowed() const { return cast.has_one_scale() && !(amax <= FLT_MAX && tensor_amax[0] <= FLT_MAX); }

    // Calls `emit(place, values)` for every TILE vectors of a region, each of which is `decode(exact, codes, scales)`.
    template <typename Decode, typename Emit>
    void quantize(const Region& region, Decode decode, Emit emit) {
        Floats seen = {}, least = all(INFINITY), most = {};
        const Scales shared = scales_for(tensor_amax);
        for_tiles(matrix, region, length, [&](Place at, Floats* tile) {
            const Floats own = amax_of(tile, length);
            seen = raise(seen, own);
            if (cast.hadamard) hadamard(tile, length);
            Floats noise[WIDE_TILE];
            if (cast.stochastic) draw(at, noise);
            for (int64_t first = 0; first < length; first += run) {
                const Floats block = block_amax(at, first, tile, own);
                const Scales scales = cast.has_one_scale() ? shared : scales_for(block);
                least = (block > 0) & (scales.inverse > 0) ? at_most(least, scales.inverse) : least;
                most = block > 0 ? at_least(most, scales.inverse) : most;
                round_run(tile + first, scales, cast.stochastic ? noise + first : nullptr, decode);
            }
            for (int64_t k = 0; k < length && at.column + k < matrix.inner; k += TILE)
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
            if (!cast.hadamard && (matrix.row_stride == 1 || matrix.inner_stride == 1))
                found = amax_of_lines(matrix, region);
            else
                for_tiles(matrix, region, length, [&](Place, Floats* tile) {
                    if (cast.hadamard) hadamard(tile, length);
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

    int64_t runs() const { return ceil_div(matrix.inner, length) * length / run; }
    int64_t slot(Place at, int64_t offset) const {
        return (at.group * matrix.strips() + at.strip) * runs() + (at.column + offset) / run;
    }

    // Of the block to which a run belongs, given `own`, that of the whole tile before any rotation.
    Floats block_amax(Place at, int64_t first, const Floats* tile, Floats own) const {
        if (!amaxes.empty()) return amaxes[slot(at, first)];
        return cast.has_one_scale() || (run == length && !cast.hadamard) ? own : amax_of(tile + first, run);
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
                if (cast.hadamard) hadamard(tile, length);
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
        if (cast.rule == TWO_LEVEL) {
            factor = E4M3.round(amax * (tensor_scale * float(1.0 / largest)));
            inverse = factor * (1 / tensor_scale);
            scale = at_most(1 / inverse, all(FLT_MAX));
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
        if (cast.has_one_scale()) return {scale, inverse, all(1)};
        return {scale, amax <= FLT_MAX ? inverse : all(NAN), amax <= FLT_MAX ? factor : all(NAN)};
    }

    // The fraction of a row's draw plus a column's is added up in the mantissa of a float between 1 and 2.
    void draw(Place at, Floats* noise) const {
        auto draws = [&](int64_t first) { return hash(seed + (LANE + uint32_t(first)) * 0x61C88647) >> 16 << 7; };
        const Words of_rows = draws(at.strip * LANES + (cast.noise_is_transposed ? matrix.inner : 0));
        for (int64_t k = 0; k < length; k += LANES) {
            uint32_t of_columns[LANES];
            const Words drawn = draws(at.column + k + (cast.noise_is_transposed ? 0 : matrix.rows));
            std::memcpy(of_columns, &drawn, sizeof drawn);
            for (int i = 0; i < LANES; i++)
                noise[k + i] = (Floats)(((of_rows + of_columns[i]) & 0x7FFFFF) | 0x3F800000) - (1.5f - 0x1p-17f);
        }
    }
};
