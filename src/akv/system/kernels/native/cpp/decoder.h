// A model's whole step in one call, since Python between the layers would outlast the sums.
#pragma once

#include "attention.h"
#include "experts.h"
#include "linear.h"
#include "recurrent.h"

// Two blocks, each added to the row. The first mixes tokens, by attention or by the delta rule. The second is a gated
// feed-forward network, a mixture of them, or both.
struct Layer {
    Norm mixing_norm, query_norm, key_norm, mlp_norm;
    Linear mixing_in;  // for attention: queries, keys, values, and in some models a gate for each element of the result
    Linear mixing_out, gate_up, down;
    double scale;  // of attention's scores
    DeltaRule delta_rule;
    Mixture mixture;
};

struct Decoder {
    const Layer* layers;
    Int layer_count;
    const Stored* embedding;  // [vocabulary][hidden]
    double embedding_scale;
    Norm final_norm;
    Linear head;
    void (*watch)(Int block, float* output, Int rows);  // may change each block's output before it is added; or null
};

inline void pack_rows(const std::vector<Int>& rows, Int width, float* matrix) {
    for (size_t i = 0; i < rows.size(); ++i)
        std::memmove(matrix + i * width, matrix + rows[i] * width, width * sizeof(float));
}

// Normalises and turns the queries and keys in `projected`, and stores the keys and values.
inline void write_entries(Threads& threads, const Layer& layer, const Entries& entries, Int number,
                          const Layout& layout, const float* turns, float* projected) {
    Int dim = entries.head_dim;
    threads.for_each(layout.row_count, [&](Int row) {
        float* heads = projected + row * layer.mixing_in.outputs;
        for (Int head = 0; head < entries.heads + entries.kv_heads; ++head) {
            const Norm& norm = head < entries.heads ? layer.query_norm : layer.key_norm;
            if (norm.weight) rms_norm(norm, heads + head * dim, dim, heads + head * dim);
            rotate(heads + head * dim, turns + row * dim, dim, heads + head * dim);
        }
        const float* keys = heads + entries.heads * dim;
        write_entry(entries, number, layout.slots[row], keys, keys + entries.kv_heads * dim);
    });
}

inline void apply_gates(Threads& threads, const float* gates, Int stride, Int rows, Int size, float* x) {
    threads.for_each(rows, [&](Int row) {
        for (Int i = 0; i < size; i += kLanes) {
            float* at = x + row * size + i;
            store_some(at, size - i, load_some(at, size - i) * sigmoid(load_some(gates + row * stride + i, size - i)));
        }
    });
}

inline void add_feed_forward(Threads& threads, const Layer& layer, const float* x, Int hidden, Int rows, float* y) {
    thread_local Scratch scratch[2];
    float* shared = layer.mixture.count && layer.down.panels ? scratch[0].floats(rows * hidden) : nullptr;
    if (layer.down.panels) {
        Int gated_size = layer.gate_up.outputs / 2;
        float* gated = scratch[1].floats(rows * gated_size);
        apply_linear(threads, layer.gate_up, layer.mlp_norm, x, hidden, rows, Output::kGate, gated, gated_size);
        apply_linear(threads, layer.down, {}, gated, gated_size, rows, shared ? Output::kSet : Output::kAdd,
                     shared ? shared : y, hidden);
    }
    if (layer.mixture.count) layer.mixture.add(threads, layer.mlp_norm, x, rows, shared, y);
}

// turns is [rows][head_dim], for each row's position. logits is [wanted][vocabulary]; the wanted rows ascend.
inline void decode(Threads& threads, const Decoder& model, const Entries& entries, const Layout& layout,
                   const States& states, const Int* tokens, const float* turns, const std::vector<Int>& wanted,
                   float* logits) {
    Int rows = layout.row_count, hidden = model.head.inputs;
    thread_local Scratch scratch[3];
    float* x = scratch[0].floats(rows * hidden);
    std::vector<float> watched(model.watch ? rows * hidden : 0);
    float* sum = model.watch ? watched.data() : x;  // what the blocks add to
    auto show = [&](Int block) {
        if (!model.watch) return;
        model.watch(block, sum, rows);
        for (Int i = 0; i < rows * hidden; ++i) x[i] += std::exchange(sum[i], 0);
    };
    Attention attention(threads, entries, layout), last_attention(threads, entries, layout, &wanted);

    for (Int row = 0; row < rows; ++row)
        std::transform(model.embedding + tokens[row] * hidden, model.embedding + (tokens[row] + 1) * hidden,
                       x + row * hidden, [&](Stored value) { return widen(value) * float(model.embedding_scale); });

    for (Int number = 0, attended = 0; number < model.layer_count; ++number) {
        const Layer& layer = model.layers[number];
        Int projected_size = layer.mixing_in.outputs, mixed_size = layer.mixing_out.inputs;
        float *projected = scratch[1].floats(rows * projected_size), *mixed = scratch[2].floats(rows * mixed_size);
        apply_linear(threads, layer.mixing_in, layer.mixing_norm, x, hidden, rows, Output::kSet, projected,
                     projected_size);
        bool attends = !layer.delta_rule.filters, is_last = number == model.layer_count - 1;
        if (attends)
            write_entries(threads, layer, entries, attended, layout, turns, projected);
        else
            layer.delta_rule.run(threads, states, projected, projected_size, mixed);
        if (is_last) {  // every entry and state is written, and what follows feeds only the logits
            pack_rows(wanted, hidden, x);
            pack_rows(wanted, attends ? projected_size : mixed_size, attends ? projected : mixed);
            rows = wanted.size();
        }
        if (attends) {
            (is_last ? last_attention : attention).run(attended++, projected, projected_size, layer.scale, mixed);
            Int ungated = mixed_size + 2 * entries.kv_heads * entries.head_dim;
            if (projected_size > ungated)
                apply_gates(threads, projected + ungated, projected_size, rows, mixed_size, mixed);
        }
        apply_linear(threads, layer.mixing_out, {}, mixed, mixed_size, rows, Output::kAdd, sum, hidden);
        show(2 * number);
        add_feed_forward(threads, layer, x, hidden, rows, sum);
        show(2 * number + 1);
    }

    apply_linear(threads, model.head, model.final_norm, x, hidden, rows, Output::kSet, logits, model.head.outputs);
}
