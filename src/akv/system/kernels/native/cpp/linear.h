// y = x W^T for any number of rows, with the weights packed once as `StoredPanels` or as `Int8Panels`.
#pragma once

#include <cmath>

#include "int8_panels.h"
#include "simd.h"
#include "stored_panels.h"
#include "threads.h"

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
    for (Int i = 0; i < whole; i += kLanes) store(y + i, load(x + i) * scale * load(norm.weight + i));
    for (Int i = whole; i < size; ++i) y[i] = x[i] * scale * norm.weight[i];
}

// A row of x, or zeros for null, into its tile: [chunks][kTileRows][kChunkWords]. The inner loop needs one pointer.
template <class Panels>
void pack_row(const float* x, Int inputs, const Norm& norm, float* to) {
    thread_local Scratch scratch;
    Int depth = round_up(inputs, Panels::kChunk);
    if (!x || norm.weight || depth > inputs) {
        float* row = scratch.floats(depth);
        if (!x)
            inputs = 0;
        else if (norm.weight)
            rms_norm(norm, x, inputs, row);
        else
            std::copy_n(x, inputs, row);
        std::fill(row + inputs, row + depth, 0.f);
        x = row;
    }
    for (Int k = 0; k < depth; k += Panels::kChunk, to += kTileRows * Panels::kChunkWords)
        Panels::pack_chunk(x + k, to);
}

inline void write_vector(Floats values, Output output, Int column, Int columns, float* row) {
    if (column + kLanes <= columns) {
        store(row + column, output == Output::kAdd ? values + load(row + column) : values);
        return;
    }
    for (Int lane = 0; column + lane < columns; ++lane)
        row[column + lane] = values[lane] + (output == Output::kAdd ? row[column + lane] : 0);
}

inline void write_tile(const Linear& linear, Int panel, const Floats (*totals)[2], Int rows, Output output, float* y,
                       Int y_stride) {
    for (Int row = 0; row < rows; ++row, y += y_stride) {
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

// Only a few heights of tile are compiled, since users wait for the compiler. The rest are padded with zeros.
constexpr Int tile_height(Int rows) { return rows <= 2 ? rows : std::min<Int>(round_up(rows, 4), kTileRows); }

// A block of rows stays in the second-level cache while the panels pass by it.
constexpr Int block_tiles(Int tile_words) { return std::max<Int>(4, 64 * 1024 / tile_words); }

template <class Panels, int kRows = 1>
void multiply_tile(const Linear& linear, Int panel, const float* x, Int rows, Floats (*totals)[2]) {
    if constexpr (kRows < kTileRows) {
        if (rows > kRows) return multiply_tile<Panels, tile_height(kRows + 1)>(linear, panel, x, rows, totals);
    }
    Panels::template multiply<kRows>(linear, panel, x, totals);
}

template <class Panels>
void apply_panels(Threads& threads, const Linear& linear, const Norm& norm, const float* x, Int x_stride, Int rows,
                  Output output, float* y, Int y_stride) {
    if (rows == 0) return;
    thread_local Scratch scratch;
    Int tiles = divide_up(rows, kTileRows);
    Int tile_words = divide_up(linear.inputs, Panels::kChunk) * kTileRows * Panels::kChunkWords;
    float* packed = scratch.floats(tiles * tile_words);
    threads.for_each(tiles, [&](Int tile) {
        Int first = tile * kTileRows;
        for (Int row = 0; row < tile_height(rows - first); ++row)
            pack_row<Panels>(first + row < rows ? x + (first + row) * x_stride : nullptr, linear.inputs, norm,
                             packed + tile * tile_words + row * Panels::kChunkWords);
    });

    Int blocks = divide_up(tiles, block_tiles(tile_words));
    Int panels = divide_up(linear.outputs, kPair);
    threads.for_each(blocks * panels, [&](Int item) {
        Int block = item / panels, panel = item % panels, start = tiles * block / blocks,
            stop = tiles * (block + 1) / blocks;
        for (Int tile = start; tile < stop; ++tile) {
            Int first = tile * kTileRows, count = std::min<Int>(kTileRows, rows - first);
            const float* column = y + panel * (output == Output::kGate ? kLanes : kPair);
            for (Int row = first; row < first + count; ++row) {
                __builtin_prefetch(column + row * y_stride, 1);
                if (output != Output::kGate) __builtin_prefetch(column + row * y_stride + kLanes, 1);
            }
            Floats totals[kTileRows][2];
            if (stop - start > 2 && count == kTileRows)
                Panels::multiply_in_turn(linear, panel, packed + tile * tile_words, tile - start, totals);
            else
                multiply_tile<Panels>(linear, panel, packed + tile * tile_words, count, totals);
            write_tile(linear, panel, totals, count, output, y + first * y_stride, y_stride);
        }
    });
}

// x is [rows][x_stride] and y is [rows][y_stride]. x is normalised on the way in, if `norm` has a weight.
inline void apply_linear(Threads& threads, const Linear& linear, const Norm& norm, const float* x, Int x_stride,
                         Int rows, Output output, float* y, Int y_stride) {
    auto apply = linear.is_int8 ? apply_panels<Int8Panels> : apply_panels<StoredPanels>;
    apply(threads, linear, norm, x, x_stride, rows, output, y, y_stride);
}
