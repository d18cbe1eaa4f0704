// The quantised matmul of a CPU. It casts both operands straight into the layout in which it multiplies them.
#include <memory>

#include "product.h"

struct Argument {  // precision/native.py packs these bytes
    Matrix matrix;
    Cast cast;
    const float* delayed_scales;  // one for each member, or null
    const int64_t* keys;          // likewise

    Operand of(int64_t member, int threads) const {
        Matrix own = matrix;
        own.data += member * matrix.member_stride;
        return {own, cast, delayed_scales ? delayed_scales[member] : 1, keys ? keys[member] : 0, threads};
    }
};

// Owns a `Packed` operand. It holds the codes times the blocks' factors in bf16, or times the inverse scales in fp32.
// One scale for the whole tensor waits for the product, unless `scaled` says otherwise.
class Packing {
  public:
    Packed packed;

    Packing(Operand& operand, int64_t panel, bool bf16, bool scaled) {
        const Matrix& matrix = operand.matrix;
        const int64_t panels = ceil_div(matrix.strips(), panel);
        const int64_t steps = ceil_div(matrix.inner, TILE) * (bf16 ? TILE / 2 : TILE);
        memory.reset(new Floats[matrix.groups * panels * steps * panel]);
        packed = {memory.get(), panel, panels, steps};
        auto decode = [=](Floats codes, const Scales& scales) {
            return codes * (scaled ? scales.inverse : scales.factor);
        };
        operand.quantize(decode, [=, packed = packed](Place at, const Floats* values) {
            Floats* to = packed.at(at.group, at.strip, bf16 ? at.column / 2 : at.column);
            if (bf16)
                for (int k = 0; k < TILE; k += 2)
                    to[k / 2 * panel] = (Floats)((Words)values[k] >> 16 | (Words)values[k + 1]);
            else
                for (int k = 0; k < TILE; k++) to[k * panel] = values[k];
        });
    }

  private:
    std::unique_ptr<Floats[]> memory;
};

// bf16 instructions flush subnormal inputs and sums to zero. So they get only operands that keep well within fp32's
// normal range, alone and in products. Codes without their scales always do.
bool suits_bf16(const Operand& a, const Operand& b) {
    auto least = [](const Operand& of) {
        return double(of.least_inverse) * of.cast.format.smallest_normal * of.cast.format.epsilon;
    };
    auto most = [](const Operand& of) { return double(of.most_inverse) * of.cast.format.largest; };
    return std::min({least(a), least(b), least(a) * least(b)}) > 0x1p-110 &&
           std::max({most(a), most(b), most(a) * most(b)}) < 0x1p80;
}

void matmul(Operand& a, Operand& b, bool bf16, float* result, OneDnn library, int threads) {
    const bool by_tensor = a.cast.has_one_scale() && b.cast.has_one_scale();
    const bool scaled = !bf16 && !by_tensor;
    {
        const Packing left(a, 1, bf16, scaled), right(b, PANEL, bf16, scaled);
        if (!bf16 || by_tensor || suits_bf16(a, b)) {
            float scale = a.tensor_inverse() * b.tensor_inverse();
            if (scaled && !std::isnan(scale)) scale = 1;  // the operands hold it, unless it came from an overflow
            const Output out = {result, a.matrix.rows, b.matrix.rows, false, scale};
            return multiply(left.packed, right.packed, bf16, a.matrix.groups, out, library, threads);
        }
    }
    matmul(a, b, false, result, library, threads);
}

extern "C" {

// result[members, groups, a's rows, b's rows] = a @ b.T, and amaxes[members, 2]. Returns 1 if memory ran out.
int quantized_matmul(const Argument* a, const Argument* b, float* result, float* amaxes, const OneDnn* library,
                     int threads) {
    const Matrix& shape = a->matrix;
    const bool by_member = shape.members % threads == 0 || shape.members > 4 * threads;
    const int within = by_member ? 1 : threads;
    return !within_memory(shape.members, by_member ? threads : 1, [&](int64_t begin, int64_t end) {
        for (int64_t member = begin; member < end; member++) {
            Operand left = a->of(member, within), right = b->of(member, within);
            float* own = result + member * shape.groups * shape.rows * b->matrix.rows;
            matmul(left, right, HAS_BF16 && left.fits_bf16() && right.fits_bf16(), own, *library, within);
            amaxes[2 * member] = left.amax;
            amaxes[2 * member + 1] = right.amax;
        }
    });
}

// The codes of one member's operand, and each code's inverse scale, both as [groups, rows, columns].
void codes_and_scales(const Argument* argument, float* codes, float* inverses, int64_t columns, int threads) {
    Operand operand = argument->of(0, threads);
    const int64_t rows = operand.matrix.rows;
    auto into = [=](float* to) {
        return [=](Place at, const Floats* values) {
            for (int64_t lane = 0, row = at.strip * LANES; lane < LANES && row < rows; lane++, row++)
                for (int64_t k = 0; k < std::min(TILE, columns - at.column); k++)
                    to[(at.group * rows + row) * columns + at.column + k] = values[k][lane];
        };
    };
    operand.quantize([](Floats codes, const Scales&) { return codes; }, into(codes));
    const Floats shared = all(operand.tensor_inverse());
    const bool is_shared = operand.cast.has_one_scale();
    operand.quantize([=](Floats, const Scales& scales) { return is_shared ? shared : scales.inverse; }, into(inverses));
}
}
