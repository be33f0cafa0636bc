// Lanes run across the columns, so both products are register-blocked and no sum crosses lanes. For prefill.
#pragma once

#include "softmax.h"

class ManyColumns {
  public:
    static constexpr int kWidth = 3;  // vectors in a block of columns
    static constexpr int kBlock = kWidth * kLanes;
    static constexpr Int kLimit = 192 * kPacked;  // their queries and sums fit in the second-level cache

    ManyColumns(const Columns& columns, float* partials)
        : columns_(columns), blocks_(divide_up(columns.count, kBlock)), partials_(partials) {
        thread_local Scratch state, entries;
        Int vectors = blocks_ * block_vectors();
        state_ = state.vectors(vectors);
        for (Int block = 0; block < blocks_; ++block) {
            std::fill(sums(block), queries(block + 1), Floats{});
            std::fill_n(most(block), kWidth, splat(kNoScore));
        }
        row_ = entries.floats(columns.dim + kTileKeys * (depth() + stride()));
        std::fill_n(row_, columns.dim, 0.f);
        keys_ = row_ + columns.dim, values_ = keys_ + kTileKeys * depth();
    }

    void set_queries(const float* const* heads, float scale) {
        for (Int first = 0; first < blocks_ * kBlock; first += kLanes) {
            for (Int lane = 0; lane < kLanes; ++lane) {
                if (Int later = first + lane + kLanes; later < columns_.count) fetch(heads[later], columns_.head_dim);
                scale_head(heads[std::min(first + lane, columns_.count - 1)], columns_.head_dim, scale, row_);
                pack_head(row_, columns_.dim, keys_ + lane * depth());
            }
            Floats* to = queries(first / kBlock) + first % kBlock / kLanes;
            for (Int d = 0; d < depth(); d += kLanes)
                copy_transposed(keys_ + d, depth(), reinterpret_cast<float*>(to + d * kWidth), kBlock, kLanes);
        }
    }

    // With so many queries, it is less work to turn the copy of each key the other way.
    void add(const Tile& tile, const Tile& next) {
        copy(tile);
        Lookahead ahead(next, columns_.dim);
        int pace = divide_up(kTileKeys * columns_.dim / kPair, blocks_ * (kTileKeys + columns_.dim) / kHeight);
        for (Int block = 0; block < blocks_; ++block) {
            Int last_column = std::min(columns_.count, (block + 1) * kBlock) - 1;
            Int count = std::min(tile.count, columns_.stops[last_column] - tile.first);
            if (count <= 0 || columns_.starts[block * kBlock] >= tile.first + count) continue;
            Floats scores[kTileKeys * kWidth], decays[kWidth];
            for (Int key = 0; key < count; key += kHeight) {
                ahead.advance(pace);
                multiply(keys_ + key * depth(), depth(), 1, queries(block), depth(), nullptr, scores + key * kWidth);
            }
            if (columns_.cap) cap_scores(columns_.cap, count * kWidth, reinterpret_cast<float*>(scores));
            if (columns_.stops[block * kBlock] < tile.first + count || columns_.starts[last_column] > tile.first)
                mask(tile, block, count, scores);
            if (count % kPacked) std::fill_n(scores + count++ * kWidth, kWidth, splat(-INFINITY));
            weigh(block, count, scores, decays);
            for (Int d = 0; d < columns_.dim; d += kHeight) {
                ahead.advance(pace);
                multiply(values_ + d, 1, stride(), scores, count / kPacked, decays, sums(block) + d * kWidth);
            }
        }
    }

    void finish() {
        Int dim = columns_.dim, step = partial_floats(dim);
        for (Int first = 0; first < columns_.count; first += kLanes) {
            const float* from = reinterpret_cast<float*>(sums(first / kBlock)) + first % kBlock;
            for (Int d = 0; d < step; d += kLanes)
                copy_transposed(from + d * kBlock, kBlock, partials_ + first * step + d, step, columns_.count - first);
        }
    }

  private:
    static constexpr int kHeight = kRegisters / 4;  // with kWidth sums each, this fills the registers

    // A block's state is rows of kWidth vectors: the queries as factors; dim sums; the maximum; the total; padding.
    Int block_vectors() const { return (depth() + partial_floats(columns_.dim)) * kWidth; }
    Floats* queries(Int block) const { return state_ + block * block_vectors(); }
    Floats* sums(Int block) const { return queries(block) + depth() * kWidth; }
    Floats* most(Int block) const { return sums(block) + columns_.dim * kWidth; }
    Floats* total(Int block) const { return most(block) + kWidth; }
    Int depth() const { return columns_.dim / kPacked; }
    Int stride() const { return columns_.dim + 16; }  // not a power of two, or a column would share a few cache sets

    // A square of kLanes rows, of whose columns at most `count` are written.
    static void copy_transposed(const float* from, Int from_step, float* to, Int to_step, Int count) {
        Floats rows[kLanes];
        AKV_UNROLLED(i, kLanes) rows[i] = load(from + i * from_step);
        transpose(rows);
        AKV_UNROLLED(i, kLanes)
            if (i < count) store(to + i * to_step, rows[i]);
    }

    AKV_INLINE void copy(const Tile& tile) const {
        Int dim = columns_.dim;
        for (Int key = 0; key < round_up(tile.count, kHeight); ++key) {
            const Stored* entry = tile.keys[key];
            for (Int d = 0; d < dim; d += kPair) {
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
        for (int v = 0; v < kWidth; ++v) {
            Integers starts, stops;
            for (int lane = 0; lane < kLanes; ++lane) {
                Int column = std::min(block * kBlock + v * kLanes + lane, columns_.count - 1);
                starts[lane] = columns_.starts[column] - tile.first, stops[lane] = columns_.stops[column] - tile.first;
            }
            for (int key = 0; key < count; ++key)
                scores[key * kWidth + v] =
                    (starts <= key) & (key < stops) ? scores[key * kWidth + v] : splat(-INFINITY);
        }
    }

    AKV_INLINE void weigh(Int block, Int count, Floats* scores, Floats* decays) const {
        Floats highest[kWidth], sum[kWidth];
        AKV_UNROLLED(v, kWidth) highest[v] = most(block)[v], sum[v] = Floats{};
        for (const Floats *at = scores, *end = scores + count * kWidth; at < end; at += kPacked * kWidth)
            AKV_UNROLLED(v, kWidth) highest[v] = maximum(highest[v], maximum(at[v], at[(kPacked - 1) * kWidth + v]));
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
