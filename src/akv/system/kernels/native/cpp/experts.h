// Linear layers of one size, with each row sent to the few that it has chosen. The rows of one expert go through
// together, so that its weights are read once, and all the experts' panels are shared out in one loop.
#pragma once

#include "linear.h"

// Choice i gives y[i], the product of x[i / choices_per_row] with experts[choices[i]]: zeros, if there is no such one.
template <class Panels>
void apply_chosen(Threads& threads, const Linear* experts, Int expert_count, const Int* choices, Int choice_count,
                  const Norm& norm, const float* x, Int x_stride, Int choices_per_row, Output output, float* y) {
    Int inputs = experts->inputs, outputs = output == Output::kGate ? experts->outputs / 2 : experts->outputs;
    Int tile_words = divide_up(inputs, Panels::kChunk) * kTileRows * Panels::kChunkWords;

    struct Rows {
        Int expert, count;
        Int choices[kTileRows];
    };
    std::vector<Int> order;
    for (Int choice = 0; choice < choice_count; ++choice) {
        if (choices[choice] >= 0 && choices[choice] < expert_count)
            order.push_back(choice);
        else
            std::fill_n(y + choice * outputs, outputs, 0.f);
    }
    std::sort(order.begin(), order.end(), [&](Int a, Int b) { return choices[a] < choices[b]; });
    std::vector<Rows> tiles;
    std::vector<Int> blocks;  // the first tile of each; a block has one expert
    for (Int choice : order) {
        bool is_new = tiles.empty() || tiles.back().expert != choices[choice];
        if (is_new || tiles.back().count == kTileRows) {
            if (is_new || Int(tiles.size()) - blocks.back() == block_tiles(tile_words)) blocks.push_back(tiles.size());
            tiles.push_back({choices[choice], 0, {}});
        }
        tiles.back().choices[tiles.back().count++] = choice;
    }
    blocks.push_back(tiles.size());

    thread_local Scratch scratch;
    float* packed = scratch.floats(tiles.size() * tile_words);
    threads.for_each(tiles.size(), [&](Int tile) {
        const Rows& rows = tiles[tile];
        for (Int row = 0; row < tile_height(rows.count); ++row)
            pack_row<Panels>(row < rows.count ? x + rows.choices[row] / choices_per_row * x_stride : nullptr, inputs,
                             norm, packed + tile * tile_words + row * Panels::kChunkWords);
    });

    Int panels = divide_up(experts->outputs, kPair);
    threads.for_each((blocks.size() - 1) * panels, [&](Int item) {
        Int block = item / panels, panel = item % panels;
        for (Int tile = blocks[block]; tile < blocks[block + 1]; ++tile) {
            const Rows& rows = tiles[tile];
            const Linear& expert = experts[rows.expert];
            Floats totals[kTileRows][2];
            multiply_tile<Panels>(expert, panel, packed + tile * tile_words, rows.count, totals);
            for (Int row = 0; row < rows.count; ++row)
                write_tile(expert, panel, totals + row, 1, output, y + rows.choices[row] * outputs, 0);
        }
    });
}

inline void apply_experts(Threads& threads, const Linear* experts, Int expert_count, const Int* choices,
                          Int choice_count, const Norm& norm, const float* x, Int x_stride, Int choices_per_row,
                          Output output, float* y) {
    auto apply = experts->is_int8 ? apply_chosen<Int8Panels> : apply_chosen<StoredPanels>;
    apply(threads, experts, expert_count, choices, choice_count, norm, x, x_stride, choices_per_row, output, y);
}

// Gated feed-forward networks, of which a row goes through the few with the highest scores.
struct Mixture {
    Int count, chosen;
    Int is_renormalised;  // whether the softmax is of the chosen scores alone
    Linear router;        // a score for each expert, and then the shared network's gate if there is one
    const Linear *gate_up, *down;

    // Adds to y. x, y and `shared` are [rows][hidden]; the last is what a network that every row takes gave, or null.
    void add(Threads& threads, const Norm& norm, const float* x, Int rows, const float* shared, float* y) const {
        Int hidden = router.inputs, gated_size = gate_up->outputs / 2, choice_count = rows * chosen;
        thread_local Scratch scratch[4];
        float *scores = scratch[0].floats(rows * router.outputs), *weights = scratch[1].floats(choice_count);
        float *gated = scratch[2].floats(choice_count * gated_size),
              *outputs = scratch[3].floats(choice_count * hidden);
        std::vector<Int> choices(choice_count);
        apply_linear(threads, router, norm, x, hidden, rows, Output::kSet, scores, router.outputs);
        threads.for_each(rows, [&](Int row) {
            choose(scores + row * router.outputs, &choices[row * chosen], weights + row * chosen);
        });
        apply_experts(threads, gate_up, count, choices.data(), choice_count, norm, x, hidden, chosen, Output::kGate,
                      gated);
        apply_experts(threads, down, count, choices.data(), choice_count, {}, gated, gated_size, 1, Output::kSet,
                      outputs);
        threads.for_each(rows, [&](Int row) {
            auto add_scaled = [to = y + row * hidden, hidden](const float* from, float weight) {
                for (Int i = 0; i < hidden; ++i) to[i] += weight * from[i];
            };
            for (Int i = row * chosen; i < (row + 1) * chosen; ++i) add_scaled(outputs + i * hidden, weights[i]);
            if (shared) add_scaled(shared + row * hidden, 1 / (1 + std::exp(-scores[row * router.outputs + count])));
        });
    }

  private:
    // The highest first, by insertion: whatever the scores are, even NaN, each choice is an expert.
    void choose(const float* scores, Int* choices, float* weights) const {
        for (Int expert = 0; expert < count; ++expert) {
            Int place = std::min(expert, chosen);
            for (; place > 0 && scores[expert] > scores[choices[place - 1]]; --place)
                if (place < chosen) choices[place] = choices[place - 1];
            if (place < chosen) choices[place] = expert;
        }
        float most = scores[choices[0]], total = 0;
        for (Int i = 0; i < (is_renormalised ? chosen : count); ++i)
            total += std::exp(scores[is_renormalised ? choices[i] : i] - most);
        for (Int i = 0; i < chosen; ++i) weights[i] = std::exp(scores[choices[i]] - most) / total;
    }
};
