// Weights in 8 bits, with a scale for each output and chunk of inputs, and their product with a tile of rows.
//
// The rows are rounded to 16 bits, also with a scale a chunk. That adds next to no error, and x86 multiplies such
// integers at twice the rate of floats. A chunk's sum is exact: 127 * 32767 * kChunk is below 2^31.
#pragma once

#include <limits>

#include "simd.h"
#include "tile.h"

class Int8Panels : public EvenPanels<Int8Panels> {
  public:
    static constexpr int kChunk = 64;
    static constexpr int kChunkWords = kChunk / 2 + 1;  // pairs of integers, then their scale

    static Int size_bytes(Int outputs, Int inputs) {
        return round_up(outputs, kPair) * divide_up(inputs, kChunk) * (kChunk + sizeof(float));
    }

    // [kStreams][panels][chunks][kShare / 2][kLanes * 2, in the order of `short_lane`][2 outputs, kLanes apart],
    // and then the scales, [panels][chunks][kPair].
    static void pack_panel(const Stored* weight, Int outputs, Int inputs, Int panel, void* panels) {
        Int chunks = divide_up(inputs, kChunk), stream = stream_bytes(outputs, inputs);
        int8_t* start = static_cast<int8_t*>(panels);
        float* scales = reinterpret_cast<float*>(start + kStreams * stream);
        for (int column = 0; column < kPair; ++column) {
            Int output = panel * kPair + column;
            for (Int chunk = 0; chunk < chunks; ++chunk) {
                float values[kChunk] = {};
                for (Int k = 0; output < outputs && k < std::min<Int>(kChunk, inputs - chunk * kChunk); ++k)
                    values[k] = widen(weight[output * inputs + chunk * kChunk + k]);
                int8_t levels[kChunk];
                scales[(panel * chunks + chunk) * kPair + column] = quantize(values, levels);
                int8_t* to = start + (panel * chunks + chunk) * kShare * kPair + column / kLanes;
                for (int k = 0; k < kChunk; ++k)
                    to[place(k, stream) + 2 * short_lane(column % kLanes, k % 2)] = levels[k];
            }
        }
    }

    static AKV_INLINE void pack_chunk(const float* x, float* to) {
        int16_t levels[kChunk];
        to[kChunk / 2] = quantize(x, levels);
        std::memcpy(to, levels, sizeof levels);
    }

    template <int kRows>
    static void multiply(const Linear& linear, Int panel, const float* x, Floats (*totals)[2]) {
        Int chunks = divide_up(linear.inputs, kChunk), stream = stream_bytes(linear.outputs, linear.inputs);
        const int8_t* start = static_cast<const int8_t*>(linear.panels);
        const int8_t* share = start + panel * chunks * kShare * kPair;
        const float* scales = reinterpret_cast<const float*>(start + kStreams * stream) + panel * chunks * kPair;
        AKV_UNROLLED(row, kRows) totals[row][0] = totals[row][1] = Floats{};

        for (; chunks--; x += kTileRows * kChunkWords, share += kShare * kPair, scales += kPair) {
            Integers sums[kRows][2];
            AKV_UNROLLED(row, kRows) sums[row][0] = sums[row][1] = Integers{};
            read_ahead<kRows, kPair>(scales);
#pragma GCC unroll 1
            for (int round = 0; round < kChunk / kRound; ++round) {
                AKV_UNROLLED(word, kRound / 2) {
                    const int8_t* weights = share + place(2 * word, stream) + round * kRun * kPair;
                    if (word % (kRun / 2) == 0) read_ahead<kRows, kRun * kPair>(weights);
                    Shorts both = load<Shorts>(weights);
                    Shorts first = low_bytes(both), second = both >> 8;
                    AKV_UNROLLED(row, kRows) {
                        Words input = load<uint32_t>(x + row * kChunkWords + round * kRound / 2 + word) + Words{};
                        sums[row][0] = dot_add((Shorts)input, first, sums[row][0]);
                        sums[row][1] = dot_add((Shorts)input, second, sums[row][1]);
                    }
                }
            }
            AKV_UNROLLED(row, kRows)
                AKV_UNROLLED(half, 2) {
                    Floats scale = load(scales + half * kLanes) * x[row * kChunkWords + kChunk / 2];
                    totals[row][half] =
                        multiply_add(__builtin_convertvector(sums[row][half], Floats), scale, totals[row][half]);
                }
        }
    }

  private:
    static constexpr int kShare = kChunk / kStreams;          // a chunk's inputs in each stream
    static constexpr int kRun = 4, kRound = kRun * kStreams;  // inputs are dealt to the streams kRun at a time

    // Within a chunk, the first byte for the pair of inputs that holds input k.
    static constexpr Int place(int k, Int stream) {
        return k % kRound / kRun * stream + (k / kRound * kRun + k % kRun / 2 * 2) * kPair;
    }

    static Int stream_bytes(Int outputs, Int inputs) {
        return round_up(outputs, kPair) * round_up(inputs, kChunk) / kStreams;
    }

    // Returns the scale. It is not finite if a value is not, so that such a fault reaches the output.
    template <class Level>
    static AKV_INLINE float quantize(const float* values, Level* levels) {
        constexpr float kTop = std::numeric_limits<Level>::max();
        constexpr float kRounder = 12582912.f;  // adding it leaves the nearest integer in the lowest bits
        int32_t most = 0;                       // as integers, magnitudes keep their order and NaN is the largest
        for (int k = 0; k < kChunk; ++k) most = std::max(most, load<int32_t>(values + k) & 0x7fffffff);
        float scale = std::max(load<float>(&most), 1e-20f) / kTop, inverse = 1 / scale;
        for (int k = 0; k < kChunk; ++k) {
            float rounded = values[k] * inverse + kRounder;
            levels[k] = Level(load<int32_t>(&rounded));
        }
        return most ? scale : 0;
    }
};
