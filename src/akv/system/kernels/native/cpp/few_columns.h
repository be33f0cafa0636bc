// Lanes run across the keys for the scores, and along the head for the values. For decoding, with or without a draft.
// A column's result has the same bits whichever columns are beside it, and whatever keys follow its last.
#pragma once

#include "softmax.h"

class FewColumns {
  public:
    FewColumns(const Columns& columns, float* partials) : columns_(columns), partials_(partials) {
        thread_local Scratch scratch;
        row_ = scratch.floats(columns.count * (depth() + columns.dim + kLanes + kTileKeys) + columns.dim +
                              depth() * kPair);
        queries_ = row_ + columns.dim;
        unturned_ = queries_ + columns.count * depth();
        totals_ = reinterpret_cast<Floats*>(unturned_ + columns.count * columns.dim);
        keys_ = totals_ + columns.count;
        weights_ = reinterpret_cast<float*>(keys_ + 2 * depth());
        std::fill(row_, unturned_, 0.f);
        std::fill_n(totals_, columns.count, Floats{});
        std::fill_n(partials, columns.count * partial_floats(columns.dim), 0.f);
        for (Int column = 0; column < columns.count; ++column) partial(column)[columns.dim] = kNoScore;
    }

    void set_queries(const float* const* heads, float scale) {
        for (Int column = 0; column < columns_.count; ++column)
            scale_head(heads[column], columns_.head_dim, scale, unturned_ + column * columns_.dim);
    }

    // `next` is fetched from memory meanwhile.
    void add(const Tile& tile, const Tile& next) {
        Lookahead ahead(next, columns_.dim);
        for (Int block = 0; block < tile.count; block += kPair) {
            transpose_keys(tile.keys + block, ahead);
            // Each run of keys with one shift scores the whole block, and leaves the earlier runs' scores alone.
            const float* const* turns = tile.turns + block;
            for (int first = 0; first < kPair;) {
                if (turns[first] != turn_) turn(turns[first]);
                for (Int column = 0; column < columns_.count; column += kMostScored)
                    score<kMostScored>(ahead, column, first, weights_ + column * kTileKeys + block);
                while (first < kPair && turns[first] == turn_) ++first;
            }
        }
        for (Int column = 0; column < columns_.count; column += kMostSummed) add<kMostSummed>(tile, ahead, column);
    }

    void finish() {
        for (Int column = 0; column < columns_.count; ++column)
            partial(column)[columns_.dim + 1] = sum_of_lanes(totals_[column]);
    }

  private:
    static constexpr int kMostScored = 3 * kRegisters / 16, kMostSummed = kRegisters == 32 ? 6 : 4;  // at once
    static constexpr float kHeadroom = 8;  // a score may pass the maximum by this much, which then seldom has to move
    static constexpr int kRows = kTileKeys / kPacked;  // of factors; a tile's halves are packed side by side

    Int depth() const { return columns_.dim / kPacked; }
    float* partial(Int column) const { return partials_ + column * partial_floats(columns_.dim); }

    void turn(const float* turn) {
        turn_ = turn;
        for (Int column = 0; column < columns_.count; ++column) {
            float* query = queries_ + column * depth();
            rotate(unturned_ + column * columns_.dim, turn, columns_.head_dim, kDot ? row_ : query);
            if (kDot) pack_head(row_, columns_.dim, query);
        }
    }

    AKV_INLINE void transpose_keys(const Stored* const* keys, Lookahead& ahead) const {
        constexpr int kNumbers = sizeof(Floats) / sizeof(Stored);  // in bfloat16 a whole pair, still interleaved
        constexpr bool kWidens = AKV_BFLOAT16 && !kDot;
        for (Int half = 0; half < 2; ++half, keys += kLanes)
            for (Int d = 0; d < columns_.dim; d += kNumbers) {
                Floats rows[kLanes], *to = keys_ + 2 * d / kPacked + half;
                AKV_UNROLLED(key, kLanes) rows[key] = load(keys[key] + d);
                ahead.advance(kLanes / 4);
                transpose(rows);
                AKV_UNROLLED(i, kLanes) {
                    to[2 * i] = kWidens ? widen_low((Words)rows[i]) : rows[i];
                    if (kWidens) to[2 * (kLanes + i)] = widen_high((Words)rows[i]);
                }
            }
    }

    template <int kCount>
    void score(Lookahead& shared, Int first_column, int first_key, float* scores) const {
        if constexpr (kCount > 1) {
            if (first_column + kCount > columns_.count)
                return score<kCount - 1>(shared, first_column, first_key, scores);
        }
        Int dim = depth();
        const float* queries = queries_ + first_column * dim;
        Lookahead ahead = shared;   // a copy can live in registers
        Floats sums[2][kCount][2];  // of the even and odd elements, since one would wait on its own last addition
        AKV_UNROLLED(c, kCount)
            AKV_UNROLLED(v, 2) sums[0][c][v] = sums[1][c][v] = Floats{};
        for (const Floats *keys = keys_, *end = keys_ + 2 * dim; keys < end; keys += 8, queries += 4) {
            ahead.advance(kPacked);
            AKV_UNROLLED(d, 4) {
                Factors line[2] = {in_register((Factors)keys[2 * d]), in_register((Factors)keys[2 * d + 1])};
                AKV_UNROLLED(c, kCount) {
                    Factors query = splat_factor(queries + c * dim + d);
                    AKV_UNROLLED(v, 2) sums[d % 2][c][v] = multiply_add(query, line[v], sums[d % 2][c][v]);
                }
            }
        }
        Integers lanes;
        AKV_UNROLLED(lane, kLanes) lanes[lane] = lane;
        AKV_UNROLLED(c, kCount)
            AKV_UNROLLED(v, 2) {
                float* to = scores + c * kTileKeys + v * kLanes;
                store(to, lanes >= first_key - v * kLanes ? sums[0][c][v] + sums[1][c][v] : load(to));
            }
        shared = ahead;
    }

    template <int kCount>
    void add(const Tile& tile, Lookahead& shared, Int first_column) {
        if constexpr (kCount > 1) {
            if (first_column + kCount > columns_.count) return add<kCount - 1>(tile, shared, first_column);
        }
        Lookahead ahead = shared;
        float decays[kCount];
        for (int c = 0; c < kCount; ++c) decays[c] = weigh(tile, first_column + c);

        constexpr int kPairs = 4 * kCount + 5 <= kRegisters ? 2 : 1;
        Int d = 0;
        for (; d + kPairs * kPair <= columns_.dim; d += kPairs * kPair)
            add_values<kCount, kPairs>(tile, ahead, first_column, d, decays);
        if (kPairs > 1 && d < columns_.dim) add_values<kCount, 1>(tile, ahead, first_column, d, decays);
        shared = ahead;
    }

    template <int kCount, int kPairs>
    AKV_INLINE void add_values(const Tile& tile, Lookahead& ahead, Int first_column, Int d, const float* decays) {
        const float* weights = weights_ + first_column * kTileKeys;
        Floats sums[kCount][2 * kPairs];
        AKV_UNROLLED(c, kCount)
            AKV_UNROLLED(v, 2 * kPairs) sums[c][v] = Floats{};
        for (Int key = 0, count = std::min<Int>(tile.count, kRows), to_value = columns_.dim + d; key < count; ++key) {
            if (kPairs * kPacked > 1 || key % 2) ahead.advance(divide_up(kPairs * kPacked, 2));
            const Stored *own = tile.keys[key] + to_value, *other = tile.keys[key + kTileKeys - kRows] + to_value;
            Factors value[2 * kPairs];
            AKV_UNROLLED(p, kPairs) load_values(own + p * kPair, other + p * kPair, value + 2 * p);
            AKV_UNROLLED(c, kCount) {
                Factors weight = splat_factor(weights + c * kTileKeys + key);
                AKV_UNROLLED(v, 2 * kPairs) sums[c][v] = multiply_add(weight, value[v], sums[c][v]);
            }
        }
        AKV_UNROLLED(c, kCount)
            AKV_UNROLLED(v, 2 * kPairs) {
                float* to = partial(first_column + c) + d + v * kLanes;
                store(to, multiply_add(load(to), splat(decays[c]), sums[c][v]));
            }
    }

    // Turns a column's scores into weights. Returns the factor by which its earlier sums shrink.
    AKV_INLINE float weigh(const Tile& tile, Int column) const {
        float* scores = weights_ + column * kTileKeys;
        Int start = columns_.starts[column] - tile.first, stop = columns_.stops[column] - tile.first;
        if (columns_.cap) cap_scores(columns_.cap, divide_up(tile.count, kLanes), scores);
        if (start > 0 || std::min(stop, tile.count) < kTileKeys) {
            std::fill_n(scores, std::clamp<Int>(start, 0, tile.count), -INFINITY);
            std::fill(scores + std::clamp<Int>(stop, 0, tile.count), scores + kTileKeys, -INFINITY);
        }
        Floats highest = load(scores), sum{};
        AKV_UNROLLED(v, kTileKeys / kLanes) highest = maximum(highest, load(scores + v * kLanes));
        float &most = partial(column)[columns_.dim], decay = 1;
        if (any_above(highest, most + kHeadroom)) {
            float new_most = maximum_of_lanes(highest);
            decay = power_of_two(splat(most - new_most))[0], most = new_most;
        }
        Floats top = splat(most);
        AKV_UNROLLED(v, kRows / kLanes) store(scores + v * kLanes, weights_of(scores + v * kLanes, kRows, top, sum));
        totals_[column] = multiply_add(totals_[column], splat(decay), sum);
        return decay;
    }

    Columns columns_;
    float *partials_, *row_, *queries_, *unturned_;
    Floats* totals_;               // of each column's weights, lane by lane
    Floats* keys_;                 // [depth][2]: kPair of them, one in each lane
    float* weights_;               // [count][kTileKeys], which are scores at first
    const float* turn_ = nullptr;  // of queries_
};
