// Weights in the storage type, and their product with a tile of rows. They are widened as they are loaded: one row
// streams them, and many rows reuse them from the cache.
#pragma once

#include "dot_panels.h"
#include "simd.h"
#include "tile.h"

class PlainPanels : public EvenPanels<PlainPanels> {
  public:
    static constexpr int kChunk = 16;  // inputs are padded to whole chunks
    static constexpr int kChunkWords = kChunk;

    static Int size_bytes(Int outputs, Int inputs) { return kStreams * stream_size(outputs, inputs) * sizeof(Stored); }

    // [kStreams][panels][chunks][kChunk / kStreams][kPair]
    static void pack_panel(const Stored* weight, Int outputs, Int inputs, Int panel, void* panels) {
        Int depth = round_up(inputs, kChunk), stream = stream_size(outputs, inputs);
        Stored* to = static_cast<Stored*>(panels) + panel * depth / kStreams * kPair;
        for (Int first = 0; first < depth; first += kChunk, to += kShare * kPair) {
            for (int column = 0; column < kPair; ++column) {
                Int output = panel * kPair + column, count = output < outputs ? inputs - first : 0;
                int in_pair = AKV_BFLOAT16 ? column % kLanes * 2 + column / kLanes : column;
                AKV_UNROLLED(k, kChunk) {
                    int at = k % kShare * kPair + in_pair;
                    to[k / kShare * stream + at] = k < count ? weight[output * inputs + first + k] : Stored{};
                }
            }
        }
    }

    static AKV_INLINE void pack_chunk(const float* x, float* to) { std::copy_n(x, kChunk, to); }

    // Each sum is taken in the order of the inputs, so a row's result has the same bits in a tile of any height.
    template <int kRows>
    static void multiply(const Linear& linear, Int panel, const float* x, Floats (*totals)[2]) {
        Int depth = round_up(linear.inputs, kChunk), stream = stream_size(linear.outputs, linear.inputs);
        const Stored* share = static_cast<const Stored*>(linear.panels) + panel * depth / kStreams * kPair;
        Floats sum[kRows][2];
        AKV_UNROLLED(row, kRows) sum[row][0] = sum[row][1] = Floats{};

        for (Int k = 0; k < depth; k += kChunk, x += kTileRows * kChunkWords, share += kShare * kPair) {
            AKV_UNROLLED(word, kChunkWords) {
                const Stored* weights = share + word / kShare * stream + word % kShare * kPair;
                if (word % kShare * kPair * sizeof(Stored) % 64 == 0) read_ahead<kRows, kPair>(weights);
                Floats first, second;
                load_pair(weights, first, second);
                AKV_UNROLLED(row, kRows) {
                    Floats input = splat(x[row * kChunkWords + word]);
                    sum[row][0] = multiply_add(input, first, sum[row][0]);
                    sum[row][1] = multiply_add(input, second, sum[row][1]);
                }
            }
        }
        AKV_UNROLLED(row, kRows)
            AKV_UNROLLED(half, 2) totals[row][half] = sum[row][half];
    }

  private:
    static constexpr int kShare = kChunk / kStreams;  // a chunk's inputs in each stream

    static Int stream_size(Int outputs, Int inputs) {
        return round_up(outputs, kPair) * round_up(inputs, kChunk) / kStreams;
    }
};

using StoredPanels = std::conditional_t<kDot, DotPanels, PlainPanels>;
