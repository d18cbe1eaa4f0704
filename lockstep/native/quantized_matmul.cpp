// The quantised matmul of a CPU. It casts both operands straight into the layout in which it multiplies them.
#include <memory>

#include "argument.h"
#include "product.h"
#include "readings.h"

// a @ b.T for one member. The right operand is packed whole, and the left one a block at a time, just before its use.
// In bf16 they hold their codes times the blocks' factors, and in fp32 times the inverse scales. Where each operand has
// one scale, they hold only the codes.
class Product {
  public:
    Product(Operand& a, Operand& b, bool bf16)
        : a(a),
          b(b),
          bf16(bf16),
          is_scaled(!bf16 && !(a.cast.has_one_scale() && b.cast.has_one_scale())),
          per_word(bf16 ? 2 : 1),
          steps(ceil_div(a.columns(), TILE) * TILE / per_word),
          panels(ceil_div(b.matrix.strips(), PANEL)),
          right(new Floats[b.matrix.groups * panels * steps * PANEL]) {
        b.for_all_regions([&](const Region& region) {
            pack(b, region, PANEL,
                 [&](Place at) { return panel(at.group, at.strip / PANEL, at.column / per_word) + at.strip % PANEL; });
        });
    }

    // Threads divide the result and never a sum, so that their number changes no bit.
    void compute(float* result, const OneDnn& library, int threads) {
        const int64_t groups = a.matrix.groups, strips = a.matrix.strips();
        if (groups * a.matrix.rows * b.matrix.rows * steps < PARALLEL_PRODUCTS) threads = 1;
        const int64_t down = std::min(strips, ceil_div(ceil_div(strips, BLOCK_ROWS / LANES), threads) * threads);
        const int64_t across = std::min(panels, ceil_div(threads, groups * down));
        const float scale = is_scaled ? 1 : a.tensor_inverse() * b.tensor_inverse();
        in_parallel(groups * down * across, threads, [&](int64_t begin, int64_t end) {
            for (int64_t task = begin; task < end; task++) {
                const int64_t y = task / across % down, x = task % across;
                const Region rows = {task / (across * down), strips * y / down, strips * (y + 1) / down, 0, 0};
                compute_part(rows, panels * x / across, panels * (x + 1) / across, result, scale, library);
            }
            if (library.brgemm) library.release(true);
        });
        if (a.has_overflowed() || b.has_overflowed()) std::fill_n(result, groups * a.matrix.rows * b.matrix.rows, NAN);
    }

  private:
    Operand &a, &b;
    const bool bf16, is_scaled;
    const int64_t per_word, steps, panels;
    const std::unique_ptr<Floats[]> right;

    Floats* panel(int64_t group, int64_t number, int64_t step) const {
        return &right[((group * panels + number) * steps + step) * PANEL];
    }

    // A tile's words go to `address(place)`, `stride` vectors apart.
    template <typename Address>
    void pack(Operand& operand, const Region& region, int64_t stride, Address address) const {
        auto decode = [is_scaled = is_scaled](Floats, Floats codes, const Scales& scales) {
            return codes * (is_scaled ? scales.inverse : scales.factor);
        };
        operand.quantize(region, decode, [&](Place at, const Floats* values) {
            Floats* to = address(at);
            if (bf16)
                for (int k = 0; k < TILE; k += 2)
                    to[k / 2 * stride] = (Floats)((Words)values[k] >> 16 | (Words)values[k + 1]);
            else
                for (int k = 0; k < TILE; k++) to[k * stride] = values[k];
        });
    }

    void compute_part(Region region, int64_t first_panel, int64_t end_panel, float* result, float scale,
                      const OneDnn& library) {
        const int64_t top = region.first_strip * LANES, first_column = first_panel * PANEL * LANES;
        Floats left[BLOCK_ROWS / LANES * BLOCK_STEPS];
        Block block;
        block.left = left;
        block.panel_stride = steps * PANEL;
        block.row_stride = b.matrix.rows;
        block.result = result + (region.group * a.matrix.rows + top) * block.row_stride + first_column;
        block.rows = std::min(region.end_strip * LANES, a.matrix.rows) - top;
        block.columns = std::min(end_panel * PANEL * LANES, b.matrix.rows) - first_column;
        for (int64_t step = 0; step < steps; step += BLOCK_STEPS) {
            block.steps = std::min(BLOCK_STEPS, steps - step);
            block.right = panel(region.group, first_panel, step);
            block.adds = step > 0;
            block.scale = step + block.steps < steps ? 1 : scale;
            region.first_column = step * per_word;
            region.end_column = (step + block.steps) * per_word;
            pack(a, region, 1, [&](Place at) {
                return left + (at.strip - region.first_strip) * block.steps + (at.column / per_word - step);
            });
            if (!bf16) multiply<false>(block);
            else if (library.brgemm) multiply(block, library);
            else multiply<true>(block);
        }
    }
};

// bf16 instructions flush subnormal inputs and sums to zero. So their result stands only if the operands have kept well
// within fp32's normal range, alone and in products. Codes without their scales always do.
bool suits_bf16(const Operand& a, const Operand& b) {
    if (a.cast.has_one_scale() && b.cast.has_one_scale()) return true;
    auto least = [](const Operand& of) {
        return double(of.least_inverse) * of.cast.format.smallest_normal * of.cast.format.epsilon;
    };
    auto most = [](const Operand& of) { return double(of.most_inverse) * of.cast.format.largest; };
    return std::min({least(a), least(b), least(a) * least(b)}) > 0x1p-110 &&
           std::max({most(a), most(b), most(a) * most(b)}) < 0x1p80;
}

// Writes `decode(exact, code, scales)` for every value, as [groups, rows, columns].
template <typename Decode>
void write(Operand& operand, float* result, Decode decode) {
    const int64_t rows = operand.matrix.rows, columns = operand.columns();
    operand.for_all_regions([&](const Region& region) {
        operand.quantize(region, decode,
                         [&](Place at, const Floats* values) { write_tile(values, at, rows, columns, result); });
    });
}

extern "C" {

// result[members, groups, a's rows, b's rows] = a @ b.T, and amaxes[members, 2]. Returns 1 if memory ran out.
int quantized_matmul(const Argument* a, const Argument* b, float* result, float* amaxes, const OneDnn* library,
                     int threads) {
    auto multiply = [&](Operand& left, Operand& right, float* own, int within) {
        const bool fits = HAS_BF16 && left.fits_bf16() && right.fits_bf16();
        if (fits) Product(left, right, true).compute(own, *library, within);
        if (!fits || !suits_bf16(left, right)) Product(left, right, false).compute(own, *library, within);
    };
    return multiply_members(*a, *b, result, amaxes, threads, multiply);
}

// readings[members, READINGS]. Returns 1 if memory ran out.
int cast_readings(const Argument* argument, float* readings, int threads) {
    return !within_memory(argument->matrix.members, 1, [&](int64_t begin, int64_t end) {
        for (int64_t member = begin; member < end; member++) {
            Operand operand = argument->of(member, threads);
            read(operand, readings + member * READINGS);
        }
    });
}

// result[members, groups, rows, columns]: the codes times their inverse scales. Returns 1 if memory ran out.
int rounded(const Argument* argument, float* result, int threads) {
    return !within_memory(argument->matrix.members, 1, [&](int64_t begin, int64_t end) {
        for (int64_t member = begin; member < end; member++) {
            Operand operand = argument->of(member, threads);
            float* own = result + member * operand.size();
            write(operand, own, [](Floats, Floats codes, const Scales& scales) { return codes * scales.inverse; });
            if (operand.has_overflowed()) std::fill_n(own, operand.size(), NAN);
        }
    });
}

// The codes of one member's operand, and each code's inverse scale, both as [groups, rows, columns].
void codes_and_scales(const Argument* argument, float* codes, float* inverses, int threads) {
    Operand operand = argument->of(0, threads);
    write(operand, codes, [](Floats, Floats codes, const Scales&) { return codes; });
    write(operand, inverses, [](Floats, Floats, const Scales& scales) { return scales.inverse; });
    if (operand.has_overflowed()) std::fill_n(inverses, operand.size(), NAN);
}
}
