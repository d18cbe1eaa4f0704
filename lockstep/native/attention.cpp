// Scaled dot-product attention in fp32, forward and backward, for AVX-512.
//
// A vector holds one value for each of LANES queries, which are called a strip. A strip's scores are then one vector a
// key, so softmax needs no sum across lanes, and the scores never leave the cache.
#include <cmath>
#include <vector>

#include "vectors.h"

using Vectors = std::vector<Floats>;

struct Sizes {
    int64_t batch, heads, queries, keys, features, causal;
    double scale;

    int64_t chunks() const { return ceil_div(features, LANES); }
    int64_t keys_seen_by(int64_t first_query) const { return causal ? std::min(keys, first_query + LANES) : keys; }
};

// [batch, heads, tokens, features], whose features lie side by side. A head's `number` runs through the batch.
struct Heads {
    float* data;
    int64_t heads, tokens, features, batch_stride, head_stride, token_stride;

    float* at(int64_t number, int64_t token) const {
        return data + number / heads * batch_stride + number % heads * head_stride + token * token_stride;
    }

    // Some tokens as [chunks of LANES features][count], with zeros beyond the last.
    void read(int64_t number, int64_t first, int64_t count, Floats* to) const {
        const float* from = at(number, first);
        for (int64_t feature = 0; feature < features; feature += LANES)
            for (int64_t i = 0; i < count; i++)
                *to++ = first + i < tokens ? load(from + i * token_stride + feature, features - feature) : Floats{};
    }

    void write(int64_t number, int64_t first, int64_t count, const Floats* from) const {
        float* to = at(number, first);
        for (int64_t feature = 0; feature < features; feature += LANES, from += count)
            for (int64_t i = 0; i < std::min(count, tokens - first); i++)
                store(to + i * token_stride + feature, from[i], features - feature);
    }
};

// A strip by tokens becomes a strip by features, and the other way round.
void turn(const Vectors& from, Vectors& to) {
    for (size_t first = 0; first < from.size(); first += LANES) {
        Floats square[LANES];
        std::copy_n(&from[first], LANES, square);
        transpose(square);
        std::copy_n(square, LANES, &to[first]);
    }
}

// to[key] (+)= the sum over i of weights[key][i] * basis[i]
template <bool ADDS>
void combine(const Floats* weights, const Floats* basis, Floats* to, int64_t keys) {
    Floats kept[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) kept[i] = basis[i];
    for (int64_t key = 0; key < keys; key++) {
        const float* row = (const float*)(weights + key);
        Floats sums[4] = {ADDS ? to[key] : Floats{}};
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) sums[i % 4] = multiply_add(all(row[i]), kept[i], sums[i % 4]);
        to[key] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
}

// The dot product of each of the first `keys` tokens with each query of a strip that is laid out by features.
void dot_products(const Vectors& tokens, const Vectors& strip, Vectors& to, int64_t keys) {
    combine<false>(&tokens[0], &strip[0], &to[0], keys);
    for (size_t chunk = 1; chunk < strip.size() / LANES; chunk++)
        combine<true>(&tokens[chunk * to.size()], &strip[chunk * LANES], &to[0], keys);
}

// For each query, the sum of the first `keys` tokens with its own weights, as a strip by features.
void weighted_sums(const Vectors& tokens, const Vectors& weights, Vectors& to, int64_t keys) {
    for (size_t chunk = 0; chunk < to.size() / LANES; chunk++) {
        Floats sums[LANES] = {};
        const float* row = (const float*)&tokens[chunk * weights.size()];
        for (int64_t key = 0; key < keys; key++, row += LANES)
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++) sums[i] = multiply_add(all(row[i]), weights[key], sums[i]);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) to[chunk * LANES + i] = sums[i];
    }
}

// e ** x is 2 ** n times Taylor's series of the small remainder, which is exact to fp32's last digit.
inline Floats exponential(Floats x) {
    x = at_least(x, all(-150));
    const Floats n = multiply_add(x, all(float(M_LOG2E)), all(0x1.8p23f)) - 0x1.8p23f;
    const Floats remainder = multiply_add(n, all(float(float(M_LN2) - M_LN2)), multiply_add(n, all(-float(M_LN2)), x));
    Floats sum = all(1.f / 5040);
#pragma GCC unroll 7
    for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
        sum = multiply_add(sum, remainder, all(term));
    return _mm512_scalef_ps(sum, n);
}

// What both passes begin with: one head's keys and values, and the scores of one strip of its queries.
struct Scores {
    const Sizes size;
    Vectors keys, values, queries, by_features, scores;

    explicit Scores(const Sizes& size)
        : size(size),
          keys(size.chunks() * size.keys),
          values(keys),
          queries(size.chunks() * LANES),
          by_features(queries),
          scores(size.keys) {}

    void read_head(const Heads* inputs, int64_t number) {
        inputs[1].read(number, 0, size.keys, &keys[0]);
        inputs[2].read(number, 0, size.keys, &values[0]);
    }

    // Returns how many keys the strip sees. `queries` is left multiplied by the scale.
    int64_t score(const Heads& query, int64_t number, int64_t first) {
        const int64_t seen = size.keys_seen_by(first);
        query.read(number, first, LANES, &queries[0]);
        for (Floats& each : queries) each *= float(size.scale);
        turn(queries, by_features);
        dot_products(keys, by_features, scores, seen);
        for (int64_t key = first; size.causal && key < seen; key++)
            scores[key] = LANE < uint32_t(key - first) ? all(-INFINITY) : scores[key];
        return seen;
    }
};

void forward(const Sizes& size, const Heads* tensors, int64_t begin, int64_t end) {
    const Heads &query = tensors[0], &output = tensors[3], &log_sums = tensors[4];
    const int64_t strips = ceil_div(size.queries, LANES);
    Scores own(size);
    Vectors &weights = own.scores, result(own.queries);
    for (int64_t task = begin; task < end; task++) {
        const int64_t number = task / strips, first = task % strips * LANES;
        if (task == begin || !first) own.read_head(tensors, number);
        const int64_t seen = own.score(query, number, first);
        Floats most = weights[0], sum = {};
        for (int64_t key = 1; key < seen; key++) most = at_least(most, weights[key]);
        for (int64_t key = 0; key < seen; key++) sum += weights[key] = exponential(weights[key] - most);
        weighted_sums(own.values, weights, result, seen);
        for (Floats& each : result) each /= sum;
        turn(result, result);
        output.write(number, first, LANES, &result[0]);
        for (int64_t lane = 0; lane < std::min(LANES, size.queries - first); lane++)
            *log_sums.at(number, first + lane) = most[lane] + std::log(sum[lane]);
    }
}

void backward(const Sizes& size, const Heads* tensors, int64_t begin, int64_t end) {
    const Heads &query = tensors[0], &output = tensors[3], &log_sums = tensors[4], &gradient = tensors[5];
    const Heads &of_query = tensors[6], &of_key = tensors[7], &of_value = tensors[8];
    Scores own(size);
    Vectors &weights = own.scores, of_scores(weights), incoming(own.queries), turned(incoming), strip(incoming);
    for (int64_t number = begin; number < end; number++) {
        own.read_head(tensors, number);
        Vectors of_keys(own.keys.size()), of_values(of_keys);
        for (int64_t first = 0; first < size.queries; first += LANES) {
            const int64_t seen = own.score(query, number, first);
            gradient.read(number, first, LANES, &incoming[0]);
            turn(incoming, turned);
            dot_products(own.values, turned, of_scores, seen);

            output.read(number, first, LANES, &strip[0]);
            turn(strip, strip);
            Floats mean = {}, log_sum = all(INFINITY);  // which gives the padding no weight
            for (size_t feature = 0; feature < strip.size(); feature++) mean += strip[feature] * turned[feature];
            for (int64_t lane = 0; lane < std::min(LANES, size.queries - first); lane++)
                log_sum[lane] = *log_sums.at(number, first + lane);
            for (int64_t key = 0; key < seen; key++) {
                weights[key] = exponential(weights[key] - log_sum);
                of_scores[key] = weights[key] * (of_scores[key] - mean);
            }

            for (int64_t chunk = 0; chunk < size.chunks(); chunk++) {
                combine<true>(&weights[0], &incoming[chunk * LANES], &of_values[chunk * size.keys], seen);
                combine<true>(&of_scores[0], &own.queries[chunk * LANES], &of_keys[chunk * size.keys], seen);
            }
            weighted_sums(own.keys, of_scores, strip, seen);
            for (Floats& each : strip) each *= float(size.scale);
            turn(strip, strip);
            of_query.write(number, first, LANES, &strip[0]);
        }
        of_key.write(number, 0, size.keys, &of_keys[0]);
        of_value.write(number, 0, size.keys, &of_values[0]);
    }
}

// `tensors` are the query, key, value, output and log-sum-exp. For the backward pass, the gradients of the output,
// query, key and value follow. Returns 1 if memory ran out.
extern "C" int attention(const Sizes* size, const Heads* tensors, int is_backward, int threads) {
    const int64_t tasks = size->batch * size->heads * (is_backward ? 1 : ceil_div(size->queries, LANES));
    return !within_memory(tasks, threads, [&](int64_t begin, int64_t end) {
        (is_backward ? backward : forward)(*size, tensors, begin, end);
    });
}
