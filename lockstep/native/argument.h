// An operand as Python describes it, for all the members of a stack.
#pragma once

#include "cast.h"

constexpr int64_t PARALLEL_PRODUCTS = 1 << 20;  // fewer are not worth a second thread

struct Argument {  // precision/native.py packs these bytes
    Matrix matrix;
    Cast cast;
    const float* delayed_scales;  // one for each member, or null
    int64_t scale_stride;
    const int64_t* keys;  // likewise
    int64_t key_stride;

    Operand of(int64_t member, int threads) const {
        Matrix own = matrix;
        own.data += member * matrix.member_stride;
        const float scale = delayed_scales ? delayed_scales[member * scale_stride] : 1;
        Cast used = cast;
        if (cast.rule == DELAYED && scale == NO_HISTORY) used.rule = EXACT;
        return {own, used, scale, keys ? keys[member * key_stride] : 0, threads};
    }
};

// Calls `multiply(left, right, result, threads)` for each member, and notes its amaxes. Returns 1 if memory ran out.
template <typename Multiply>
int multiply_members(const Argument& a, const Argument& b, float* result, float* amaxes, int threads,
                     Multiply multiply) {
    const Matrix& shape = a.matrix;
    const bool by_member = shape.members % threads == 0 || shape.members > 4 * threads;
    const int within = by_member ? 1 : threads;
    return !within_memory(shape.members, by_member ? threads : 1, [&](int64_t begin, int64_t end) {
        for (int64_t member = begin; member < end; member++) {
            Operand left = a.of(member, within), right = b.of(member, within);
            multiply(left, right, result + member * shape.groups * shape.rows * b.matrix.rows, within);
            amaxes[2 * member] = left.amax;
            amaxes[2 * member + 1] = right.amax;
        }
    });
}
