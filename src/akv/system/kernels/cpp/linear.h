// y = x W^T for any number of rows. The weights are packed once into panels, each a run of memory that holds
// kPair outputs, and are widened as they are loaded: one row streams them, and many rows reuse them from the cache.
#pragma once

#include <cmath>

#include "simd.h"
#include "threads.h"

constexpr int kTileRows = kRegisters == 32 ? 12 : 6;  // with two sums a row, this fills the registers
constexpr int kChunk = 16;                            // inputs are padded to whole chunks
constexpr int kChunkWords = kDot ? kChunk / 2 : kChunk;

struct Linear {
    const Stored* panels;  // [outputs / kPair][inputs][kPair], both padded; with kDot, [..][inputs / 2][kPair][2]
    const float* bias;     // [outputs], padded; or null
    Int outputs, inputs;
};

struct Norm {
    const float* weight;  // null for no normalisation
    double epsilon;
};

enum class Output {
    kSet,
    kAdd,
    kGate,  // each panel is kLanes gates and kLanes values, and gives silu(gate) * value
};

inline void rms_norm(const Norm& norm, const float* x, Int size, float* y) {
    Floats squares{};
    Int whole = size - size % kLanes;
    for (Int i = 0; i < whole; i += kLanes) squares += load(x + i) * load(x + i);
    float sum = sum_of_lanes(squares);
    for (Int i = whole; i < size; ++i) sum += x[i] * x[i];
    float scale = 1 / std::sqrt(sum / size + float(norm.epsilon));
    for (Int i = 0; i < size; ++i) y[i] = x[i] * scale * norm.weight[i];
}

inline void pack_weights(Threads& threads, const Stored* weight, Int outputs, Int inputs, Stored* panels) {
    Int depth = round_up(inputs, kChunk);
    threads.for_each(divide_up(outputs, kPair), [&](Int panel) {
        Stored* to = panels + panel * depth * kPair;
        for (Int column = 0; column < kPair; ++column) {
            Int output = panel * kPair + column;
            Int in_pair = AKV_BFLOAT16 ? column % kLanes * 2 + column / kLanes : column;
            for (Int k = 0; k < depth; ++k) {
                Int at = kDot ? (k / 2 * kPair + column) * 2 + k % 2 : k * kPair + in_pair;
                to[at] = output < outputs && k < inputs ? weight[output * inputs + k] : Stored{};
            }
        }
    });
}

// One row of x, into its tile: [chunks][kTileRows][kChunkWords], so that the inner loop needs one pointer.
inline void pack_row(const float* x, Int inputs, const Norm& norm, float* to) {
    thread_local Scratch scratch;
    Int depth = round_up(inputs, kChunk);
    float* row = scratch.floats(depth);
    if (norm.weight)
        rms_norm(norm, x, inputs, row);
    else
        std::copy_n(x, inputs, row);
    std::fill(row + inputs, row + depth, 0.f);
    for (Int k = 0; k < depth; k += kChunk, to += kTileRows * kChunkWords) {
        if constexpr (kDot) {
            static_assert(!kDot || kLanes == kChunk);
            typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
            store(to, __builtin_convertvector(narrow(load(row + k), Floats{}), Halves));
        } else {
            std::copy_n(row + k, kChunk, to);
        }
    }
}

inline void write_vector(Floats values, Output output, Int column, Int columns, float* row) {
    if (column + kLanes <= columns) {
        store(row + column, output == Output::kAdd ? values + load(row + column) : values);
        return;
    }
    for (Int lane = 0; column + lane < columns; ++lane)
        row[column + lane] = values[lane] + (output == Output::kAdd ? row[column + lane] : 0);
}

template <int kRows>
void multiply_tile(const Linear& linear, Int panel, const float* x, Int rows, Output output, float* y, Int y_stride) {
    if constexpr (kRows > 1) {
        if (rows < kRows) return multiply_tile<kRows - 1>(linear, panel, x, rows, output, y, y_stride);
    }
    constexpr int kChains = kRows <= 2 ? 2 : 1;  // too few sums would wait on their own last addition
    constexpr int kStep = kDot ? 2 * kPair : kPair;
    Int depth = round_up(linear.inputs, kChunk);
    const Stored* weights = linear.panels + panel * depth * kPair;
    Floats sums[kChains][kRows][2];
    AKV_UNROLLED(chain, kChains)
        AKV_UNROLLED(row, kRows) sums[chain][row][0] = sums[chain][row][1] = Floats{};

    for (Int k = 0; k < depth; k += kChunk, x += kTileRows * kChunkWords) {
        AKV_UNROLLED(word, kChunkWords) {
            if (word * kStep * sizeof(Stored) % 64 == 0) __builtin_prefetch(weights + 2048 / sizeof(Stored));
            if (kStep * sizeof(Stored) > 64) __builtin_prefetch(weights + 2112 / sizeof(Stored));
            auto& sum = sums[word % kChains];
            if constexpr (kDot) {
                Words first = load<Words>(weights), second = load<Words>(weights + kPair);
                AKV_UNROLLED(row, kRows) {
                    Words input = load<uint32_t>(x + row * kChunkWords + word) + Words{};
                    sum[row][0] = dot_add(input, first, sum[row][0]);
                    sum[row][1] = dot_add(input, second, sum[row][1]);
                }
            } else {
                Floats first, second;
                load_pair(weights, first, second);
                AKV_UNROLLED(row, kRows) {
                    Floats input = splat(x[row * kChunkWords + word]);
                    sum[row][0] = multiply_add(input, first, sum[row][0]);
                    sum[row][1] = multiply_add(input, second, sum[row][1]);
                }
            }
            weights += kStep;
        }
    }

    Floats totals[kRows][2];
    AKV_UNROLLED(row, kRows)
        AKV_UNROLLED(half, 2)
            totals[row][half] = kChains == 2 ? sums[0][row][half] + sums[kChains - 1][row][half] : sums[0][row][half];
    for (int row = 0; row < kRows; ++row, y += y_stride) {
        Floats first = totals[row][0], second = totals[row][1];
        if (linear.bias)
            first += load(linear.bias + panel * kPair), second += load(linear.bias + panel * kPair + kLanes);
        if (output == Output::kGate) {
            Floats decay = power_of_two(-maximum(splat(-126.f), first * kLog2E));
            store(y + panel * kLanes, first / (1.f + decay) * second);
        } else {
            write_vector(first, output, panel * kPair, linear.outputs, y);
            write_vector(second, output, panel * kPair + kLanes, linear.outputs, y);
        }
    }
}

// x is [rows][x_stride] and y is [rows][y_stride]. x is normalised on the way in, if `norm` has a weight.
inline void apply_linear(Threads& threads, const Linear& linear, const Norm& norm, const float* x, Int x_stride,
                         Int rows, Output output, float* y, Int y_stride) {
    if (rows == 0) return;
    thread_local Scratch scratch;
    Int tiles = divide_up(rows, kTileRows);
    Int tile_words = divide_up(linear.inputs, kChunk) * kTileRows * kChunkWords;
    float* packed = scratch.floats(tiles * tile_words);
    threads.for_each(tiles, [&](Int tile) {
        for (Int row = tile * kTileRows; row < std::min(rows, (tile + 1) * kTileRows); ++row)
            pack_row(x + row * x_stride, linear.inputs, norm,
                     packed + tile * tile_words + row % kTileRows * kChunkWords);
    });

    // A block of rows stays in the second-level cache while the panels pass by it.
    Int blocks = divide_up(tiles, std::max<Int>(4, 64 * 1024 / tile_words));
    Int panels = divide_up(linear.outputs, kPair);
    threads.for_each(blocks * panels, [&](Int item) {
        Int block = item / panels;
        for (Int tile = tiles * block / blocks; tile < tiles * (block + 1) / blocks; ++tile) {
            Int row = tile * kTileRows;
            multiply_tile<kTileRows>(linear, item % panels, packed + tile * tile_words, rows - row, output,
                                     y + row * y_stride, y_stride);
        }
    });
}
