// What the formats of weights share. A matrix is cut into panels of kPair outputs, and a batch into tiles of rows.
#pragma once

#include "simd.h"
#include "threads.h"

constexpr int kTileRows = kRegisters == 32 ? 12 : 6;  // with two sums a row, this fills the registers

// A core reads memory much faster from several places at once than from one, so each panel is dealt out over this
// many distant runs of memory, and the next panel continues each of them.
constexpr int kStreams = 4;

struct Linear {
    const void* panels;
    const float* bias;  // [outputs], padded; or null
    Int outputs, inputs;
    Int is_int8;
};

// For a format whose panels are all of one size, whatever their weights.
template <class Panels>
struct EvenPanels {
    static Int bytes(Threads&, const Stored*, Int outputs, Int inputs) { return Panels::size_bytes(outputs, inputs); }

    static void multiply_in_turn(const Linear& linear, Int panel, const float* x, Int, Floats (*totals)[2]) {
        Panels::template multiply<kTileRows>(linear, panel, x, totals);
    }

    static void pack(Threads& threads, const Stored* weight, Int outputs, Int inputs, void* panels) {
        threads.for_each(divide_up(outputs, kPair),
                         [&](Int panel) { Panels::pack_panel(weight, outputs, inputs, panel, panels); });
    }
};

// For a loop that is about to read kCount numbers of a stream. With many rows, memory keeps up unasked.
template <int kRows, int kCount, class Number>
AKV_INLINE void read_ahead(const Number* numbers) {
    constexpr int kLines = kRows <= 4 ? divide_up(kCount * sizeof(Number), 64) : 0;
    AKV_UNROLLED(line, kLines) __builtin_prefetch(reinterpret_cast<const char*>(numbers) + 512 + 64 * line, 0, 0);
}
