// A quantised matmul that adds as a GPU's FP8 tensor cores do. precision/accumulators.py has the rule.
//
// The rule truncates every product to a multiple of a unit, and here one fused multiply-add does that. A sum is kept
// on top of an offset so large that fp32's own spacing is the unit, and the CPU is set to round down. Adding the size
// of a product then adds its truncated size. To subtract it, the sum is negated before and after, and since two
// negations cancel, the sum only changes its sign where a product's sign differs from the last one's.
#include <memory>

#include "argument.h"

constexpr int FRACTION_BITS = 13;  // of a term, below the group's largest exponent
constexpr int SUM_BITS = 13;       // of a group's sum, below its own leading bit
constexpr int64_t CHAIN = 128;     // products, after which a sum moves to fp32 unless accumulation is fast

constexpr uint32_t SIGN = 0x80000000, MANTISSA_BITS = 23;
constexpr int64_t ROWS = 4, PANEL = 2;  // the sums in registers are so many rows of the result, by so many strips
constexpr int64_t BLOCK = 8;            // strips of the left operand, which are cast just before their use
constexpr int64_t CHAIN_TILES = CHAIN / TILE;

using Bytes = uint8_t __attribute__((vector_size(4 * LANES)));

template <typename Vector>
Vector larger(Vector a, Vector b) {
    return a > b ? a : b;
}

// TILE codes of each row of a strip.
struct Codes {
    Floats sizes[TILE];
    Words flips[TILE];          // the sign bit, where it differs from that of the group's previous code
    Words exponents[TILE / 4];  // a byte each: 64 more than the exponent, or 0 for a zero, which so never counts
    Floats inverse_scale;

    void fill(const Floats* codes, float smallest_normal, int group) {
        for (int k = 0; k < TILE; k++) {
            sizes[k] = magnitude(codes[k]);
            flips[k] = ((Words)codes[k] ^ (k % group ? (Words)codes[k - 1] : Words{})) & SIGN;
        }
        for (int word = 0; word < TILE / 4; word++) {
            Words four = {};
#pragma GCC unroll 4
            for (int byte = 0; byte < 4; byte++) {
                const Floats size = sizes[4 * word + byte];
                const Words biased = (Words)at_least(size, all(smallest_normal)) >> MANTISSA_BITS;
                four |= (size == 0 ? Words{} : biased - (127 - 64)) << 8 * byte;
            }
            exponents[word] = four;
        }
    }
};

// The offset for a group's sum, from the exponents of its products, four to a lane, and from the sum so far.
inline Floats offset_for(Bytes exponents, Floats sum) {
    exponents = larger(exponents, (Bytes)((Words)exponents << 16));
    exponents = larger(exponents, (Bytes)((Words)exponents << 8));
    // Two exponents together are biased by 128, so the sum's gets 1 more than fp32 gives it.
    const Words top = larger((Words)exponents >> 1, (Words)magnitude(sum) + (1 << MANTISSA_BITS)) & 0x7F800000;
    constexpr uint32_t ONE_AND_A_HALF = 1 << (MANTISSA_BITS - 1);  // which leaves room on either side
    return (Floats)(top + (((MANTISSA_BITS - FRACTION_BITS - 1) << MANTISSA_BITS) + ONE_AND_A_HALF));
}

#define FOR_EACH_SUM \
    _Pragma("GCC unroll 4") for (int i = 0; i < ROWS; i++) _Pragma("GCC unroll 2") for (int j = 0; j < PANEL; j++)

// Adds the products of `group` codes, from the `first` on, to the sums of ROWS rows, from `row` on.
// The CPU must be rounding down. Were this inlined, the compiler might move its work to where it is not.
[[gnu::noinline]] void add_group(const Codes& a, int row, const Codes* b, int first, int group, Floats (*sums)[PANEL]) {
    Bytes exponents[ROWS][PANEL] = {};
    for (int word = first / 4; word < (first + group) / 4; word++) FOR_EACH_SUM {
        const Bytes both = (Bytes)(Words{} + a.exponents[word][row + i]) + (Bytes)b[j].exponents[word];
        exponents[i][j] = larger(exponents[i][j], both);
    }
    Floats offsets[ROWS][PANEL], raised[ROWS][PANEL];
    FOR_EACH_SUM {
        offsets[i][j] = offset_for(exponents[i][j], sums[i][j]);
        const Floats signed_offset = (Floats)((Words)offsets[i][j] | ((Words)sums[i][j] & SIGN));
        raised[i][j] = magnitude(signed_offset + magnitude(sums[i][j]));
    }
    for (int k = first; k < first + group; k++) FOR_EACH_SUM {
        const Words flipped = (Words)raised[i][j] ^ (a.flips[k][row + i] ^ b[j].flips[k]);
        raised[i][j] = multiply_add(all(a.sizes[k][row + i]), b[j].sizes[k], (Floats)flipped);
    }
    FOR_EACH_SUM {
        const Floats exact = magnitude(raised[i][j]) - offsets[i][j];
        sums[i][j] = (Floats)((Words)exact & (~0u << (MANTISSA_BITS - SUM_BITS)));
    }
}

// Within its scope, this thread's arithmetic rounds down.
struct RoundingDown {
    const unsigned before = _MM_GET_ROUNDING_MODE();
    RoundingDown() { _MM_SET_ROUNDING_MODE(_MM_ROUND_DOWN); }
    ~RoundingDown() { _MM_SET_ROUNDING_MODE(before); }
};

// a @ b.T for one member.
class Product {
  public:
    Product(Operand& a, Operand& b, int group, bool is_fast)
        : a(a),
          b(b),
          group(group),
          is_fast(is_fast),
          tiles(ceil_div(a.columns(), TILE)),
          panels(ceil_div(b.matrix.strips(), PANEL)),
          right(new Codes[b.matrix.groups * panels * tiles * PANEL]) {
        b.for_all_regions([&](const Region& region) {
            pack(b, region, [&](Place at) { return panel(at.group, at.strip / PANEL, at.column) + at.strip % PANEL; });
        });
        for (int64_t each = 0; each < b.matrix.groups; each++)
            for (int64_t strip = b.matrix.strips(); strip < panels * PANEL; strip++)
                for (int64_t column = 0; column < a.columns(); column += TILE)
                    panel(each, panels - 1, column)[strip % PANEL] = Codes();
    }

    void compute(float* result, int threads) {
        const int64_t groups = a.matrix.groups, strips = a.matrix.strips();
        if (groups * a.matrix.rows * b.matrix.rows * tiles * TILE < PARALLEL_PRODUCTS) threads = 1;
        const int64_t down = std::min(strips, ceil_div(ceil_div(strips, BLOCK), threads) * threads);
        in_parallel(groups * down, threads, [&](int64_t begin, int64_t end) {
            for (int64_t task = begin; task < end; task++) {
                const int64_t y = task % down;
                compute_rows({task / down, strips * y / down, strips * (y + 1) / down, 0, 0}, result);
            }
        });
        if (a.has_overflowed() || b.has_overflowed()) std::fill_n(result, groups * a.matrix.rows * b.matrix.rows, NAN);
    }

  private:
    Operand &a, &b;
    const int group;
    const bool is_fast;
    const int64_t tiles, panels;
    const std::unique_ptr<Codes[]> right;

    Codes* panel(int64_t matrix, int64_t number, int64_t column) const {
        return &right[((matrix * panels + number) * tiles + column / TILE) * PANEL];
    }

    template <typename Address>
    void pack(Operand& operand, const Region& region, Address address) const {
        Floats inverse_scale = {};  // no block is narrower than a tile
        auto decode = [&](Floats, Floats codes, const Scales& scales) {
            inverse_scale = scales.inverse;
            return codes;
        };
        operand.quantize(region, decode, [&](Place at, const Floats* codes) {
            address(at)->fill(codes, operand.cast.format.smallest_normal, group);
            address(at)->inverse_scale = inverse_scale;
        });
    }

    void compute_rows(Region region, float* result) {
        Codes left[BLOCK][CHAIN_TILES];
        for (int64_t column = 0; column < a.columns(); column += CHAIN) {
            region.first_column = column;
            region.end_column = std::min(column + CHAIN, a.columns());
            pack(a, region, [&](Place at) { return &left[at.strip - region.first_strip][at.column % CHAIN / TILE]; });
            for (int64_t number = 0; number < panels; number++) add_chain(region, left, number, result);
        }
    }

    // Adds the products of a region of the left operand and a panel of the right one to their part of the result.
    void add_chain(const Region& region, const Codes (*left)[CHAIN_TILES], int64_t number, float* result) const {
        const int64_t top = region.first_strip * LANES, width = b.matrix.rows, columns = width - number * PANEL * LANES;
        const int64_t rows = std::min(region.end_strip * LANES, a.matrix.rows) - top;
        const int64_t length = region.end_column - region.first_column;
        const Codes* others = panel(region.group, number, region.first_column);
        result += (region.group * a.matrix.rows + top) * width + number * PANEL * LANES;
        auto so_far = [&](int64_t row, int j) {
            const bool has_begun = region.first_column > 0 && row < rows;
            return has_begun ? load(result + row * width + j * LANES, columns - j * LANES) : Floats{};
        };

        Floats sums[BLOCK * LANES][PANEL];
        for (int64_t row = 0; row < ceil_div(rows, ROWS) * ROWS; row++)
            for (int j = 0; j < PANEL; j++) sums[row][j] = is_fast ? so_far(row, j) : Floats{};
        {
            const RoundingDown down;
            for (int64_t k = 0; k < length; k += group)
                for (int64_t row = 0; row < rows; row += ROWS) {
                    const Codes& own = left[row / LANES][k / TILE];
                    add_group(own, row % LANES, others + k / TILE * PANEL, k % TILE, group, sums + row);
                }
        }

        const bool scales_each_chain = a.cast.width;
        const bool scales_the_total = !a.cast.width && region.end_column == a.columns();
        for (int64_t row = 0; row < rows; row++)
            for (int j = 0; j < PANEL; j++) {
                const Floats scale = left[row / LANES][0].inverse_scale[row % LANES] * others[j].inverse_scale;
                const Floats part = scales_each_chain ? sums[row][j] * scale : sums[row][j];
                const Floats total = (is_fast ? Floats{} : so_far(row, j)) + part;
                store(result + row * width + j * LANES, scales_the_total ? total * scale : total, columns - j * LANES);
            }
    }
};

// As quantized_matmul.cpp's. Both operands have blocks of the same width, which is CHAIN or a whole row.
extern "C" int tensor_core_matmul(const Argument* a, const Argument* b, float* result, float* amaxes, int group,
                                  int is_fast, int threads) {
    auto multiply = [&](Operand& left, Operand& right, float* own, int within) {
        Product(left, right, group, is_fast).compute(own, within);
    };
    return multiply_members(*a, *b, result, amaxes, threads, multiply);
}
