// Lanes run across the columns, so both products are register-blocked and no sum crosses lanes. For prefill.
#pragma once

#include "softmax.h"

class ManyColumns {
  public:
    static constexpr int kWidth = 3;  // vectors in a block of columns
    static constexpr int kBlock = kWidth * kLanes;
    static constexpr Int kLimit = 192;  // their queries and sums fit in the second-level cache

    ManyColumns(const Columns& columns, float* partials)
        : columns_(columns), blocks_(divide_up(columns.count, kBlock)), partials_(partials) {
        thread_local Scratch state, entries;
        Int vectors = blocks_ * block_vectors();
        state_ = state.vectors(vectors);
        std::fill_n(state_, vectors, Floats{});
        for (Int block = 0; block < blocks_; ++block) std::fill_n(most(block), kWidth, splat(kNoScore));
        row_ = entries.floats(columns.dim + kTileKeys * (depth() + stride()));
        std::fill_n(row_, columns.dim, 0.f);
        keys_ = row_ + columns.dim, values_ = keys_ + kTileKeys * depth();
    }

    void set_query(Int column, const float* query, float scale) {
        float* to = reinterpret_cast<float*>(queries(column / kBlock)) + column % kBlock;
        for (Int d = 0; d < columns_.head_dim; ++d) row_[d] = query[d] * scale;
        pack_head(row_, columns_.dim, keys_);
        for (Int d = 0; d < depth(); ++d) std::memcpy(to + d * kBlock, keys_ + d, sizeof(float));
    }

    // With so many queries, it is less work to turn the copy of each key the other way.
    void add(const Tile& tile, const Tile& next) {
        copy(tile, next);
        for (Int block = 0; block < blocks_; ++block) {
            Int last_column = std::min(columns_.count, (block + 1) * kBlock) - 1;
            Int count = std::min(tile.count, columns_.stops[last_column] - tile.first);
            if (count <= 0 || columns_.starts[block * kBlock] >= tile.first + count) continue;
            Floats scores[kTileKeys * kWidth], decays[kWidth];
            for (Int key = 0; key < count; key += kHeight)
                multiply(keys_ + key * depth(), depth(), 1, queries(block), depth(), nullptr, scores + key * kWidth);
            if (columns_.cap) cap_scores(columns_.cap, count * kWidth, reinterpret_cast<float*>(scores));
            if (columns_.stops[block * kBlock] < tile.first + count || columns_.starts[last_column] > tile.first)
                mask(tile, block, count, scores);
            if (count % kPacked) std::fill_n(scores + count++ * kWidth, kWidth, splat(-INFINITY));
            weigh(block, count, scores, decays);
            for (Int d = 0; d < columns_.dim; d += kHeight)
                multiply(values_ + d, 1, stride(), scores, count / kPacked, decays, sums(block) + d * kWidth);
        }
    }

    void finish() {
        for (Int column = 0; column < columns_.count; ++column) {
            const float* from = reinterpret_cast<float*>(sums(column / kBlock)) + column % kBlock;
            float* to = partials_ + column * partial_floats(columns_.dim);
            for (Int d = 0; d < columns_.dim + 2; ++d) to[d] = from[d * kBlock];
        }
    }

  private:
    static constexpr int kHeight = kRegisters / 4;  // with kWidth sums each, this fills the registers

    // A block's state is rows of kWidth vectors: the queries as factors; dim sums; the maximum; the total.
    Int block_vectors() const { return (depth() + columns_.dim + 2) * kWidth; }
    Floats* queries(Int block) const { return state_ + block * block_vectors(); }
    Floats* sums(Int block) const { return queries(block) + depth() * kWidth; }
    Floats* most(Int block) const { return sums(block) + columns_.dim * kWidth; }
    Floats* total(Int block) const { return most(block) + kWidth; }
    Int depth() const { return columns_.dim / kPacked; }
    Int stride() const { return columns_.dim + 16; }  // not a power of two, or a column would share a few cache sets

    AKV_INLINE void copy(const Tile& tile, const Tile& next) const {
        Int dim = columns_.dim;
        for (Int key = 0; key < round_up(tile.count, kHeight); ++key) {
            const Stored* entry = tile.keys[key];
            for (Int d = 0; d < dim; d += kPair) {
                __builtin_prefetch(next.keys[key] + d), __builtin_prefetch(next.keys[key] + dim + d);
                Floats first, second;
                load_pair(entry + d, first, second);
                store(row_ + d, first), store(row_ + d + kLanes, second);
                if (key % kPacked) continue;
                Factors values[2];
                load_values(entry + dim + d, tile.keys[key + kPacked - 1] + dim + d, values);
                AKV_UNROLLED(v, 2) store(values_ + key / kPacked * stride() + d + v * kLanes, values[v]);
            }
            rotate<-1>(row_, tile.turns[key], columns_.head_dim, row_);
            pack_head(row_, dim, keys_ + key * depth());
        }
    }

    // out[r] = out[r] * decays + the sum over i of a[r * row_step + i * depth_step] * b[i], for kHeight rows r.
    static AKV_INLINE void multiply(const float* a, Int row_step, Int depth_step, const Floats* b, Int depth,
                                    const Floats* decays, Floats* out) {
        Floats sums[kHeight][kWidth];
        AKV_UNROLLED(r, kHeight)
            AKV_UNROLLED(v, kWidth) sums[r][v] = decays ? out[r * kWidth + v] * decays[v] : Floats{};
        for (const Floats* end = b + depth * kWidth; b < end; a += depth_step, b += kWidth) {
            Factors line[kWidth];
            AKV_UNROLLED(v, kWidth) line[v] = in_register((Factors)b[v]);
            AKV_UNROLLED(r, kHeight) {
                Factors factor = splat_factor(a + r * row_step);
                AKV_UNROLLED(v, kWidth) sums[r][v] = multiply_add(factor, line[v], sums[r][v]);
            }
        }
        AKV_UNROLLED(r, kHeight)
            AKV_UNROLLED(v, kWidth) out[r * kWidth + v] = sums[r][v];
    }

    void mask(const Tile& tile, Int block, Int count, Floats* scores) const {
        for (Int column = block * kBlock; column < std::min(columns_.count, (block + 1) * kBlock); ++column) {
            float* own = reinterpret_cast<float*>(scores) + column % kBlock;
            for (Int key = 0; key < std::min(count, columns_.starts[column] - tile.first); ++key)
                own[key * kBlock] = -INFINITY;
            for (Int key = std::max<Int>(0, columns_.stops[column] - tile.first); key < count; ++key)
                own[key * kBlock] = -INFINITY;
        }
    }

    AKV_INLINE void weigh(Int block, Int count, Floats* scores, Floats* decays) const {
        Floats highest[kWidth], sum[kWidth];
        AKV_UNROLLED(v, kWidth) highest[v] = most(block)[v], sum[v] = Floats{};
        for (Int key = 0; key < count; ++key)
            AKV_UNROLLED(v, kWidth) highest[v] = maximum(highest[v], scores[key * kWidth + v]);
        for (Int row = 0; row < count / kPacked; ++row)
            AKV_UNROLLED(v, kWidth) {
                const float* from = reinterpret_cast<float*>(scores + row * kPacked * kWidth + v);
                scores[row * kWidth + v] = (Floats)weights_of(from, kBlock, highest[v], sum[v]);
            }
        AKV_UNROLLED(v, kWidth) {
            decays[v] = power_of_two(most(block)[v] - highest[v]);
            most(block)[v] = highest[v];
            total(block)[v] = total(block)[v] * decays[v] + sum[v];
        }
    }

    Columns columns_;
    Int blocks_;
    float *partials_, *row_, *keys_, *values_;
    Floats* state_;
};
