// Online softmax of some queries over tiles of keys: what `FewColumns` and `ManyColumns` share, with their interface.
//
// A column is one query head of one token. All the columns here share a key head, so each key is read once for all.
// Set the queries, then `add` each tile, then `finish`. Scores are in base 2.
// With the dot product, queries and weights are rounded to bfloat16, like the keys and values that they multiply.
#pragma once

#include <cmath>

#include "simd.h"

constexpr int kTileKeys = 64;
constexpr float kNoScore = -1e30f;  // the maximum before any key is seen; finite, so that differences are too

// Rotary embedding, with element i paired to element i + dim / 2. `turn` is cosines, then sines. `to` may be `x`.
template <int kDirection = 1>
AKV_INLINE void rotate(const float* x, const float* turn, Int dim, float* to) {
    Int half = dim / 2, i = 0;
    auto rotate_at = [&](auto zero) {
        using Part = decltype(zero);
        Part a = load<Part>(x + i), b = load<Part>(x + half + i), cos = load<Part>(turn + i),
             sin = load<Part>(turn + half + i) * float(kDirection);
        store(to + i, a * cos - b * sin), store(to + half + i, b * cos + a * sin);
    };
    for (; i + kLanes <= half; i += kLanes) rotate_at(Floats{});
    for (; i < half; ++i) rotate_at(0.f);
}

// Some keys of a view, from any number of extents. Entries past `count` repeat the last, so that loops may run over.
struct Tile {
    const Stored* keys[kTileKeys];  // each is followed by its value
    const float* turns[kTileKeys];  // for each key, the turn of a query that undoes its shift
    Int count;
    Int first;  // the number of keys before this tile, in the segment's view
};

struct Columns {
    Int count;
    Int head_dim;
    Int dim;  // head_dim, padded to whole pairs
    // Both [count] and ascending: a column attends to the keys of the view from its start up to its stop.
    const Int *starts, *stops;
    float cap;  // that scores approach and never pass; or 0
};

inline void cap_scores(float cap, Int vectors, float* scores) {
    for (float* end = scores + vectors * kLanes; scores < end; scores += kLanes)
        store(scores, hyperbolic_tangent(load(scores) * (1 / cap)) * cap);
}

// Fetches a tile from memory, a little at each call, since all at once it would stall the arithmetic. It works on both
// halves together: two streams are faster than one, above all over short extents.
class Lookahead {
  public:
    Lookahead(const Tile& tile, Int dim) : key_(tile.keys), end_(tile.keys + kTileKeys / 2), entry_size_(2 * dim) {}

    AKV_INLINE void advance(int times) {
        while (times--) advance();
    }

    AKV_INLINE void advance() {
        if (key_ == end_) return;
        for (Int line = 0; line < kPair; line += 64 / sizeof(Stored)) {
            __builtin_prefetch(key_[0] + at_ + line);
            __builtin_prefetch(key_[kTileKeys / 2] + at_ + line);
        }
        if ((at_ += kPair) == entry_size_) at_ = 0, ++key_;
    }

  private:
    const Stored* const* key_;
    const Stored* const* end_;
    Int entry_size_, at_ = 0;
};

// A column's partial result is `dim` weighted sums, then the maximum score and the sum of the weights.
constexpr Int partial_floats(Int dim) { return dim + kLanes; }

AKV_INLINE void scale_head(const float* x, Int size, float scale, float* to) {
    Int d = 0;
    for (; d + kLanes <= size; d += kLanes) store(to + d, load(x + d) * scale);
    for (; d < size; ++d) to[d] = x[d] * scale;
}

// A query or a key as factors, in the order of a stored key. `to` may be `x`.
AKV_INLINE void pack_head(const float* x, Int dim, float* to) {
    for (Int d = 0; d < dim; d += kPair) {
        Floats first = load(x + d), second = load(x + d + kLanes);
        if constexpr (kDot)
            store(to + d / 2, narrow(first, second));
        else
            store(to + d, first), store(to + d + kLanes, second);
    }
}

// kPair numbers of a value as factors. With the dot product, each has the same number of `other` beside it.
AKV_INLINE void load_values(const Stored* value, const Stored* other, Factors* to) {
#if AKV_DOT && AKV_BFLOAT16
    Words a = load<Words>(value), b = load<Words>(other);
    to[0] = (a & 0xffffu) | b << 16, to[1] = a >> 16 | (b & 0xffff0000u);
#else
    load_pair(value, to[0], to[1]);
#endif
}

// The weights of kPacked vectors of scores, `step` floats apart, as factors. They are added to `total` as rounded.
AKV_INLINE Factors weights_of(const float* scores, Int step, Floats most, Floats& total) {
#if AKV_DOT && AKV_BFLOAT16
    Words weights = narrow(rough_power_of_two(load(scores) - most), rough_power_of_two(load(scores + step) - most));
    total = multiply_add(weights, narrow(splat(1), splat(1)), total);
#else
    Floats weights = in_register(power_of_two(load(scores) - most));
    total += weights;
#endif
    return weights;
}
