// Weights in bfloat16 for the dot product, kept without loss in about 12 bits each, since decoding waits for memory.
//
// Each output's weights are divided by a power of two, which brings the largest just under 2. Nearly all of them are
// then above 2^-15, and so have the same four top bits of exponent. A unit is four vectors of weights. If that holds
// for a whole unit, the fourth vector is stored in those bits of the other three. The rare other units stay whole.
#pragma once

#include <numeric>

#include "simd.h"
#include "threads.h"
#include "tile.h"

class DotPanels {
  public:
    static constexpr int kChunk = kLanes;  // inputs are padded to whole chunks
    static constexpr int kChunkWords = kChunk / 2;

    static Int bytes(Threads& threads, const Stored* weight, Int outputs, Int inputs) {
        return find_starts(threads, weight, outputs, inputs).back() * sizeof(Words);
    }

    // The start of each panel, in vectors, and then the panels. Each is its scales, a bit for each unit, and its units.
    static void pack(Threads& threads, const Stored* weight, Int outputs, Int inputs, void* panels) {
        std::vector<Int> starts = find_starts(threads, weight, outputs, inputs);
        std::memcpy(panels, starts.data(), (starts.size() - 1) * sizeof(Int));
        threads.for_each(starts.size() - 1, [&](Int panel) {
            Words* to = static_cast<Words*>(panels) + starts[panel];
            const Words* unit = scaled_units(weight, outputs, inputs, panel, to);
            auto* is_whole = reinterpret_cast<uint8_t*>(to + 2);
            std::fill(to + 2, to + head_vectors(inputs), Words{});
            to += head_vectors(inputs);
            for (Int number = 0; number < unit_count(inputs); ++number, unit += 4) {
                if (can_fold(unit)) {
                    fold(unit, to), to += 3;
                } else {
                    is_whole[number / 8] |= 1 << number % 8;
                    to = std::copy_n(unit, 4, to);
                }
            }
        });
    }

    static AKV_INLINE void pack_chunk(const float* x, float* to) {
        typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
        store(to, __builtin_convertvector(narrow(load(x), Floats{}), Halves));
    }

    // Each sum is taken in the order of the inputs, so a row's result has the same bits in a tile of any height.
    template <int kRows>
    static void multiply(const Linear& linear, Int panel, const float* x, Floats (*totals)[2]) {
        Reader reader(linear, panel);
        multiply_units<kRows>(linear, panel, x, totals, [&](Int number, Words* unit) { reader.next(number, unit); });
    }

    // For whole tiles that pass by a panel in turn. The first keeps it unfolded for the rest, which fetch the next one.
    static void multiply_in_turn(const Linear& linear, Int panel, const float* x, Int turn, Floats (*totals)[2]) {
        thread_local Scratch scratch;
        Int count = unit_count(linear.inputs);
        auto* kept = reinterpret_cast<Words*>(scratch.vectors(4 * count));
        if (turn == 0) {
            Reader reader(linear, panel);
            return multiply_units<kTileRows>(linear, panel, x, totals, [&](Int number, Words* unit) {
                reader.next(number, unit);
                AKV_UNROLLED(i, 4) kept[4 * number + i] = unit[i];
            });
        }
        bool fetches = turn <= 3 && (panel + 1) * kPair < linear.outputs;
        const Words* ahead = fetches ? head_of(linear, panel + 1) + (turn - 1) * count : kept;
        multiply_units<kTileRows>(linear, panel, x, totals, [&](Int number, Words* unit) {
            __builtin_prefetch(ahead + fetches * number, 0, 2);
            AKV_UNROLLED(i, 4) unit[i] = in_register(kept[4 * number + i]);
        });
    }

  private:
    static constexpr int kUnits = kChunk / 4;  // in a chunk; a unit is [2 pairs of inputs][2][kLanes outputs][2]
    static constexpr int kAhead = 64;          // vectors that are asked of memory before they are needed
    static constexpr uint32_t kSpare = 0x78007800, kUsual = 0x38003800;  // those four bits, and what they usually are
    static constexpr int kTurns[] = {4, 24, 28};  // which bring each vector's spare bits to their place in the fourth

    static constexpr Int unit_count(Int inputs) { return divide_up(inputs, kChunk) * kUnits; }
    static constexpr Int head_vectors(Int inputs) { return 2 + divide_up(unit_count(inputs), 8 * sizeof(Words)); }

    static const Words* head_of(const Linear& linear, Int panel) {
        return static_cast<const Words*>(linear.panels) + static_cast<const Int*>(linear.panels)[panel];
    }

    struct Reader {
        const uint8_t* is_whole;
        const Words* from;

        Reader(const Linear& linear, Int panel)
            : is_whole(reinterpret_cast<const uint8_t*>(head_of(linear, panel) + 2)),
              from(head_of(linear, panel) + head_vectors(linear.inputs)) {}

        AKV_INLINE void next(uint64_t number, Words* unit) {
            AKV_UNROLLED(line, 3) __builtin_prefetch(from + kAhead + line, 0, 2);
            if (__builtin_expect(is_whole[number / 8] >> number % 8 & 1, 0)) {
                AKV_UNROLLED(i, 4) unit[i] = from[i];
                from += 4;
            } else {
                unfold(from, unit), from += 3;
            }
        }
    };

    template <int kRows, class Read>
    static AKV_INLINE void multiply_units(const Linear& linear, Int panel, const float* x, Floats (*totals)[2],
                                          Read read) {
        Floats sum[kRows][2];
        AKV_UNROLLED(row, kRows) sum[row][0] = sum[row][1] = Floats{};
        for (uint64_t number = 0, count = unit_count(linear.inputs); number < count; ++number) {
            Words unit[4];
            read(number, unit);
            const float* inputs = x + number / kUnits * kTileRows * kChunkWords + number % kUnits * 2;
            AKV_UNROLLED(word, 2)
                AKV_UNROLLED(row, kRows) {
                    Words input = load<uint32_t>(inputs + row * kChunkWords + word) + Words{};
                    AKV_UNROLLED(half, 2) sum[row][half] = multiply_add(input, unit[2 * word + half], sum[row][half]);
                }
        }
        const Words* head = head_of(linear, panel);
        Floats scales[2] = {(Floats)head[0], (Floats)head[1]};
        AKV_UNROLLED(row, kRows)
            AKV_UNROLLED(half, 2) totals[row][half] = sum[row][half] * scales[half];
    }

    template <class Bits>
    static constexpr AKV_INLINE Bits turn_left(Bits bits, int count) {
        return bits << count | bits >> (32 - count);
    }
    static AKV_INLINE Words select(uint32_t mask, Words set, Words clear) { return clear ^ ((set ^ clear) & mask); }

    static bool can_fold(const Words* unit) {
        Words unusual{};
        AKV_UNROLLED(i, 4) unusual |= (unit[i] ^ kUsual) & kSpare;
        uint32_t any = 0;
        for (int lane = 0; lane < kLanes; ++lane) any |= unusual[lane];
        return !any;
    }

    static AKV_INLINE void fold(const Words* unit, Words* to) {
        AKV_UNROLLED(i, 3) to[i] = select(kSpare, turn_left(unit[3], 32 - kTurns[i]), unit[i]);
    }

    static AKV_INLINE void unfold(const Words* from, Words* unit) {
        unit[3] = kUsual + Words{};
        AKV_UNROLLED(i, 3) {
            Words folded = in_register(from[i]);
            unit[3] = select(turn_left(kSpare, kTurns[i]), turn_left(folded, kTurns[i]), unit[3]);
            unit[i] = select(kSpare, kUsual + Words{}, folded);
        }
    }

    // A panel's units, whole, in this thread's scratch memory; and the two vectors of scales that restore them.
    static const Words* scaled_units(const Stored* weight, Int outputs, Int inputs, Int panel, Words* scales) {
        thread_local Scratch scratch;
        Int words = divide_up(inputs, kPair) * kLanes;
        auto* units = reinterpret_cast<Words*>(scratch.vectors(2 * words));
        for (int half = 0; half < 2; ++half) {
            Floats most = splat(0x1p-60f);
            for (Int word = 0; word < words; word += kLanes) {
                Floats rows[kLanes];
                for (Int lane = 0, output = panel * kPair + half * kLanes; lane < kLanes; ++lane, ++output) {
                    Int count = output < outputs ? inputs - 2 * word : 0;
                    rows[lane] = count >= kPair ? load(weight + output * inputs + 2 * word) : Floats{};
                    if (0 < count && count < kPair)
                        std::memcpy(rows + lane, weight + output * inputs + 2 * word, count * sizeof(Stored));
                }
                transpose(rows);
                for (int i = 0; i < kLanes; ++i) {
                    Words exponents = (units[2 * (word + i) + half] = (Words)rows[i]) & 0x7f807f80u;
                    most = maximum(most, maximum(widen_low(exponents), widen_high(exponents)));
                }
            }
            Floats scale = -maximum(-most, splat(-0x1p60f)), inverse = 1 / scale;
            scales[half] = (Words)scale;
            for (Int at = half; at < 2 * words; at += 2)
                units[at] = narrow(widen_low(units[at]) * inverse, widen_high(units[at]) * inverse);
        }
        return units;
    }

    // One more than there are panels.
    static std::vector<Int> find_starts(Threads& threads, const Stored* weight, Int outputs, Int inputs) {
        Int panels = divide_up(outputs, kPair);
        std::vector<Int> sizes(1 + panels, head_vectors(inputs));
        sizes[0] = divide_up(panels * sizeof(Int), sizeof(Words));
        threads.for_each(panels, [&](Int panel) {
            Words scales[2];
            const Words* units = scaled_units(weight, outputs, inputs, panel, scales);
            Int vectors = 0;
            for (Int number = 0; number < unit_count(inputs); ++number) vectors += can_fold(units + 4 * number) ? 3 : 4;
            sizes[1 + panel] += vectors;
        });
        std::partial_sum(sizes.begin(), sizes.end(), sizes.begin());
        return sizes;
    }
};
