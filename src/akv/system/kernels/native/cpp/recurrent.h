// The gated delta rule and the short convolution before it: the recurrent layers of Qwen3-Next and Qwen3.5.
//
// Tokens are taken one after another, even in a prompt, so a row has the same bits wherever the steps are cut. A head's
// state stays in the nearest cache meanwhile, which makes that a small part of the layer's cost.
#pragma once

#include "linear.h"

// A sequence's consecutive rows, and the slots of its state before them (null at its start) and after.
struct Carry {
    Int first_row, rows;
    const Int *before, *after;
};

// A state is a run of bytes, laid through its slots of the cache's first piece, then those of the second, and so on.
struct States {
    char* data;  // [pieces][capacity][cell_bytes]
    Int capacity, cell_bytes, slot_count;
    const Carry* carries;
    Int carry_count;

    void read(const Carry& carry, Int offset, Int bytes, void* to) const {
        if (!carry.before) return void(std::memset(to, 0, bytes));
        walk(carry.before, offset, bytes,
             [&](char* cell, Int done, Int size) { std::memcpy(static_cast<char*>(to) + done, cell, size); });
    }

    void write(const Carry& carry, Int offset, Int bytes, const void* from) const {
        walk(carry.after, offset, bytes,
             [&](char* cell, Int done, Int size) { std::memcpy(cell, static_cast<const char*>(from) + done, size); });
    }

  private:
    template <class Visit>
    void walk(const Int* slots, Int offset, Int bytes, const Visit& visit) const {
        for (Int done = 0, size; done < bytes; done += size) {
            Int cell = (offset + done) / cell_bytes, within = (offset + done) % cell_bytes, at = cell % slot_count;
            size = cell_bytes - within;
            for (Int next = at + 1; size < bytes - done && next < slot_count && slots[next] == slots[next - 1] + 1;
                 ++next)
                size += cell_bytes;
            size = std::min(size, bytes - done);
            visit(data + (cell / slot_count * capacity + slots[at]) * cell_bytes + within, done, size);
        }
    }
};

// Up to a vector of numbers, with zeros past `count`.
AKV_INLINE Floats load_some(const float* from, Int count) {
    if (count >= kLanes) return load(from);
    Floats vector{};
    for (Int lane = 0; lane < count; ++lane) vector[lane] = from[lane];
    return vector;
}

AKV_INLINE void store_some(float* to, Int count, Floats vector) {
    if (count >= kLanes) return store(to, vector);
    for (Int lane = 0; lane < count; ++lane) to[lane] = vector[lane];
}

AKV_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + power_of_two(-maximum(splat(-126.f), x * kLog2E))); }

// A row comes in as queries, keys and values, which are the convolution's channels; then a gate for each element of the
// values; then for each value head how strongly it writes, and for each its time step.
struct DeltaRule {
    Int key_heads, value_heads, key_dim, value_dim, taps;
    const float* filters;      // [taps][channels], the oldest input's first; or null, in a layer that attends
    const float* rates;        // [value_heads]: of decay, in each unit of time
    const float* step_biases;  // [value_heads]
    Norm norm;
    Int state_offset;  // in bytes: of every head's matrix in float32, and then the convolution's last inputs as Stored

    Int value_size() const { return value_heads * value_dim; }

    // x is [rows][stride], and is overwritten. out is [rows][value_size].
    void run(Threads& threads, const States& states, float* x, Int stride, float* out) const {
        Int heads = 2 * key_heads + value_heads;
        threads.for_each(states.carry_count * heads, [&](Int item) {
            const Carry& carry = states.carries[item % states.carry_count];
            convolve(states, carry, item / states.carry_count, x + carry.first_row * stride, stride);
        });
        threads.for_each(states.carry_count * value_heads, [&](Int item) {
            const Carry& carry = states.carries[item % states.carry_count];
            advance(states, carry, item / states.carry_count, x + carry.first_row * stride, stride,
                    out + carry.first_row * value_size());
        });
    }

  private:
    static constexpr int kVectors = kRegisters / 8, kColumns = kVectors * kLanes;  // of a matrix, taken together
    static constexpr Int kRowsAhead = 4;  // rows lie too far apart for the CPU to fetch them unasked

    Int key_size() const { return key_heads * key_dim; }
    Int channels() const { return 2 * key_size() + value_size(); }

    static AKV_INLINE void fetch(const float* numbers, Int count) {
        for (Int i = 0; i < count; i += 16) __builtin_prefetch(numbers + i);
    }

    // One head of queries, keys or values, in place. The first two leave with the lengths that the rule wants.
    void convolve(const States& states, const Carry& carry, Int head, float* x, Int stride) const {
        bool is_value = head >= 2 * key_heads;
        Int dim = is_value ? value_dim : key_dim, kept = (taps - 1) * dim;
        Int first = is_value ? 2 * key_size() + (head - 2 * key_heads) * dim : head * dim;
        Int offset = state_offset + value_size() * key_dim * sizeof(float) + (taps - 1) * first * sizeof(Stored);
        thread_local Scratch scratch;
        thread_local std::vector<Stored> last;
        float* inputs = scratch.floats(kept + carry.rows * dim);
        last.resize(kept + 1);
        states.read(carry, offset, kept * sizeof(Stored), last.data());
        std::transform(last.data(), last.data() + kept, inputs, [](Stored value) { return widen(value); });

        for (Int row = 0; row < carry.rows; ++row, inputs += dim) {
            float* own = x + row * stride + first;
            if (row + kRowsAhead < carry.rows) fetch(own + kRowsAhead * stride, dim);
            Floats squares{};
            for (Int d = 0; d < dim; d += kLanes) {
                Floats input = load_some(own + d, dim - d), sum{};
                // Rounded now as the state will round it.
                store_some(inputs + kept + d, dim - d, AKV_BFLOAT16 ? widen_low(narrow(input, Floats{})) : input);
                for (Int tap = 0; tap < taps; ++tap)
                    sum = multiply_add(load_some(filters + tap * channels() + first + d, dim - d),
                                       load_some(inputs + tap * dim + d, dim - d), sum);
                sum *= sigmoid(sum);
                squares = multiply_add(sum, sum, squares);
                store_some(own + d, dim - d, sum);
            }
            if (is_value) continue;
            float scale = 1 / std::sqrt((sum_of_lanes(squares) + 1e-6f) * (head < key_heads ? dim : 1));
            for (Int d = 0; d < dim; ++d) own[d] *= scale;
        }
        for (Int i = 0; i < kept; ++i) {
            uint32_t bits = load<uint32_t>(inputs + i);
            last[i] = AKV_BFLOAT16 ? Stored(bits >> 16) : Stored(inputs[i]);
        }
        states.write(carry, offset, kept * sizeof(Stored), last.data());
    }

    // One value head. Its matrix is [key_dim][value_dim], and is kept in blocks of kColumns, which do not interact.
    void advance(const States& states, const Carry& carry, Int head, const float* x, Int stride, float* out) const {
        thread_local Scratch scratch[2];
        float *block = scratch[0].floats(key_dim * kColumns), *factors = scratch[1].floats(2 * carry.rows);
        for (Int row = 0; row < carry.rows; ++row) {
            const float* own = x + row * stride + channels() + value_size() + head;
            float step = own[value_heads] + step_biases[head];
            factors[2 * row] = std::exp(-rates[head] * (step > 20 ? step : std::log1p(std::exp(step))));
            factors[2 * row + 1] = 1 / (1 + std::exp(-own[0]));
        }
        const float* queries = x + head / (value_heads / key_heads) * key_dim;
        out += head * value_dim;
        for (Int first = 0; first < value_dim; first += kColumns) {
            Int columns = std::min<Int>(kColumns, value_dim - first), runs = columns == kColumns ? 1 : key_dim;
            Int offset = state_offset + (head * value_dim + first) * key_dim * sizeof(float);
            Int bytes = key_dim / runs * columns * sizeof(float);
            if (columns < kColumns) std::fill_n(block, key_dim * kColumns, 0.f);
            for (Int run = 0; run < runs; ++run)
                states.read(carry, offset + run * bytes, bytes, block + run * kColumns);
            scan(block, columns, carry.rows, factors, queries, x + 2 * key_size() + head * value_dim + first, stride,
                 out + first);
            for (Int run = 0; run < runs; ++run)
                states.write(carry, offset + run * bytes, bytes, block + run * kColumns);
        }
        for (Int row = 0; row < carry.rows; ++row, out += value_size()) {
            const float* gates = x + row * stride + channels() + head * value_dim;
            if (row + kRowsAhead < carry.rows) fetch(gates + kRowsAhead * stride, value_dim);
            rms_norm(norm, out, value_dim, out);
            for (Int d = 0; d < value_dim; d += kLanes) {
                Floats gate = load_some(gates + d, value_dim - d);
                store_some(out + d, value_dim - d, load_some(out + d, value_dim - d) * gate * sigmoid(gate));
            }
        }
    }

    // One pass over the block decays it, writes a row into it, answers that row's query, and looks up the next row's
    // key. The pass for row -1 changes nothing, and only looks up the first key.
    void scan(float* block, Int columns, Int rows, const float* factors, const float* queries, const float* values,
              Int stride, float* out) const {
        const Int dim = key_dim;
        Floats recalled[kVectors] = {};
        for (Int row = -1; row < rows; ++row) {
            const float *query = queries + std::max<Int>(row, 0) * stride, *key = query + key_size();
            const float* next_key = queries + std::min(row + 1, rows - 1) * stride + key_size();
            if (row + kRowsAhead < rows) {
                Int ahead = (row + kRowsAhead) * stride;
                fetch(queries + ahead, dim), fetch(queries + ahead + key_size(), dim), fetch(values + ahead, columns);
            }
            Floats decay = splat(row < 0 ? 1 : factors[2 * row]), change[kVectors], answer[kVectors];
            AKV_UNROLLED(v, kVectors) {
                change[v] = Floats{};
                if (row >= 0) {
                    Floats value = load_some(values + row * stride + v * kLanes, columns - v * kLanes);
                    change[v] = multiply_add(-decay, recalled[v], value) * factors[2 * row + 1];
                }
                answer[v] = recalled[v] = Floats{};
            }
            for (Int i = 0; i < dim; ++i) {
                Floats k = splat(key[i]), q = splat(query[i]), next = splat(next_key[i]);
                AKV_UNROLLED(v, kVectors) {
                    float* at = block + i * kColumns + v * kLanes;
                    Floats state = multiply_add(k, change[v], load(at) * decay);
                    store(at, state);
                    answer[v] = multiply_add(q, state, answer[v]);
                    recalled[v] = multiply_add(next, state, recalled[v]);
                }
            }
            if (row < 0) continue;
            AKV_UNROLLED(v, kVectors)
                store_some(out + row * value_size() + v * kLanes, columns - v * kLanes, answer[v]);
        }
    }
};
