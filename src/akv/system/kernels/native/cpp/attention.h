// Attention over extents. Keys stay as they were computed; each extent is read with the queries turned against its
// shift. This file cuts a batch into tasks, walks their extents, and merges their results.
#pragma once

#include <atomic>
#include <cmath>

#include "few_columns.h"
#include "many_columns.h"
#include "threads.h"

struct Entries {
    Stored* data;  // [layers][kv_heads][capacity][2][padded_dim]: a key, then its value
    Int capacity, heads, kv_heads, head_dim;
    double softcap;      // or 0
    const float* sinks;  // [layers][heads]: a score that takes weight and has no value; or null

    Int padded_dim() const { return round_up(head_dim, kPair); }
    Int entry_size() const { return 2 * padded_dim(); }
    Stored* keys(Int layer, Int kv_head) const { return data + (layer * kv_heads + kv_head) * capacity * entry_size(); }
};

struct Extent {
    Int first_slot, length;
    Int turn;  // a row of Layout::turns
};

struct Segment {
    Int rows, extents;  // how many of each; its own rows are the last keys of its extents
};

struct Layout {
    Int row_count, segment_count;
    const Int* slots;  // [rows]
    const Segment* segments;
    const Extent* extents;
    const float* turns;  // [turns][head_dim]: cosines, then sines
    const Int* passed;   // [rows]: how many of its segment's keys are before each row's window; or null
};

// keys and values are one token's, [kv_heads][head_dim].
inline void write_entry(const Entries& entries, Int layer, Int slot, const float* keys, const float* values) {
    Int dim = entries.head_dim;
    auto write = [dim](const float* from, Stored* to) {
        Int d = 0;
        for (; d + kPair <= dim; d += kPair) store_pair(to + d, load(from + d), load(from + d + kLanes));
        if (d == dim) return;
        float pair[kPair] = {};
        std::copy(from + d, from + dim, pair);
        store_pair(to + d, load(pair), load(pair + kLanes));
    };
    for (Int head = 0; head < entries.kv_heads; ++head) {
        Stored* key = entries.keys(layer, head) + slot * entries.entry_size();
        write(keys + head * dim, key);
        write(values + head * dim, key + entries.padded_dim());
    }
}

// The division of one batch's attention among the threads. It is the same for every layer.
//
// A segment of a few rows is a reply's token and its draft. The keys of such rows are cut at fixed places, so each row
// has the same bits as it would in a step of its own, and drafts cannot change a reply even by rounding.
class Attention {
  public:
    // For all the rows; or for those in `only`, which ascend, and whose queries and results are then packed together.
    Attention(Threads& threads, const Entries& entries, const Layout& layout, const std::vector<Int>* only = nullptr)
        : threads_(threads), entries_(entries), layout_(layout), sharing_(entries.heads / entries.kv_heads) {
        make_groups(only);
        make_tasks();
    }

    // queries is [rows][stride], starting with [heads][head_dim]; out is [rows][heads][head_dim].
    void run(Int layer, const float* queries, Int stride, float scale, float* out) {
        thread_local Scratch scratch;
        float* partials = scratch.floats(partial_floats_);
        std::vector<std::atomic<Int>> finished(groups_.size());
        threads_.for_each(tasks_.size(), [&](Int item) {
            const Task& task = tasks_[item];
            const Group& group = groups_[task.group];
            float* first = partials + group.partials;
            float* own = first + task.part * part_floats(group);
            if (group.is_few)
                accumulate<FewColumns>(task, layer, queries, stride, scale, own);
            else
                accumulate<ManyColumns>(task, layer, queries, stride, scale, own);
            if (++finished[task.group] == group.parts) merge(group, layer, first, out);
        });
    }

  private:
    static constexpr Int kFewRows = 12;

    // Some of a segment's columns for one key head. Column c is query head c % sharing of row c / sharing.
    struct Group {
        const Extent* extents;
        const Int* passed;  // from its first row on; or null
        Int first_row, earlier_keys, kv_head, first_column, columns;
        bool is_few;
        Int parts = 0, partials = 0;
    };

    // One part of the keys that a group sees.
    struct Task {
        Int group, part;
    };

    Int start_key(const Group& group, Int column) const {
        return group.passed ? group.passed[(group.first_column + column) / sharing_] : 0;
    }
    Int stop_key(const Group& group, Int column) const {
        return group.earlier_keys + (group.first_column + column) / sharing_ + 1;
    }
    Int key_count(const Group& group) const { return stop_key(group, group.columns - 1) - start_key(group, 0); }
    // Where a part starts, among the group's keys. Those of few rows grow, so that a long context has not too many.
    Int part_start(const Group& group, Int part) const {
        if (group.is_few) return std::min(key_count(group), kTileKeys * part * (part + 3) / 2);
        return key_count(group) * part / group.parts;
    }
    Int part_floats(const Group& group) const { return group.columns * partial_floats(entries_.padded_dim()); }

    Int head_of(const Group& group, Int column) const {
        return group.kv_head * sharing_ + (group.first_column + column) % sharing_;
    }
    Int offset_of(const Group& group, Int column, Int stride) const {
        Int row = group.first_row + (group.first_column + column) / sharing_;
        return row * stride + head_of(group, column) * entries_.head_dim;
    }

    void make_groups(const std::vector<Int>* only) {
        const Extent* extents = layout_.extents;
        Int row = 0, packed = 0;
        for (Int number = 0; number < layout_.segment_count; ++number) {
            const Segment& segment = layout_.segments[number];
            Int earlier_keys = -segment.rows;
            for (Int i = 0; i < segment.extents; ++i) earlier_keys += extents[i].length;
            if (!only) add_groups(extents, row, row, segment.rows, earlier_keys);
            auto is_here = [&](Int at) { return only && at < Int(only->size()) && (*only)[at] < row + segment.rows; };
            for (Int rows; is_here(packed); packed += rows) {
                for (rows = 1; is_here(packed + rows) && (*only)[packed + rows] == (*only)[packed] + rows;) ++rows;
                add_groups(extents, (*only)[packed], packed, rows, earlier_keys + (*only)[packed] - row);
            }
            extents += segment.extents, row += segment.rows;
        }
    }

    void add_groups(const Extent* extents, Int row_in_layout, Int first_row, Int rows, Int earlier_keys) {
        if (layout_.passed && 1 < rows && rows <= kFewRows) {  // under a window, each row's keys start elsewhere
            for (Int row = 0; row < rows; ++row)
                add_groups(extents, row_in_layout + row, first_row + row, 1, earlier_keys + row);
            return;
        }
        const Int* passed = layout_.passed ? layout_.passed + row_in_layout : nullptr;
        for (Int head = 0; head < entries_.kv_heads; ++head)
            for (Int first = 0; first < rows * sharing_; first += ManyColumns::kLimit) {
                Int columns = std::min(ManyColumns::kLimit, rows * sharing_ - first);
                groups_.push_back({extents, passed, first_row, earlier_keys, head, first, columns, rows <= kFewRows});
            }
    }

    // The keys of many rows are split only as far as it takes to keep every thread busy.
    void make_tasks() {
        auto cost = [this](const Group& group) { return key_count(group) * (group.columns + 4); };
        Int total = 0;
        for (const Group& group : groups_) total += cost(group);
        for (Int index = 0; index < Int(groups_.size()); ++index) {
            Group& group = groups_[index];
            Int wanted = divide_up(cost(group) * 6 * threads_.count(), total);
            group.parts = group.is_few ? 1 : std::min(wanted, divide_up(key_count(group), 2 * kTileKeys));
            while (part_start(group, group.parts) < key_count(group)) ++group.parts;
            group.partials = partial_floats_;
            partial_floats_ += group.parts * part_floats(group);
            for (Int part = 0; part < group.parts; ++part) tasks_.push_back({index, part});
        }
    }

    template <class Softmax>
    void accumulate(const Task& task, Int layer, const float* queries, Int stride, float scale, float* partials) const {
        const Group& group = groups_[task.group];
        Int dim = entries_.padded_dim(), starts[ManyColumns::kLimit], stops[ManyColumns::kLimit];
        const float* heads[ManyColumns::kLimit];
        for (Int column = 0; column < group.columns; ++column) {
            starts[column] = start_key(group, column), stops[column] = stop_key(group, column);
            heads[column] = queries + offset_of(group, column, stride);
        }
        float cap = float(entries_.softcap) * kLog2E;
        Softmax softmax({group.columns, entries_.head_dim, dim, starts, stops, cap}, partials);
        softmax.set_queries(heads, scale * kLog2E);

        const Stored* keys = entries_.keys(layer, group.kv_head);
        const Extent* extent = group.extents;
        Int first = start_key(group, 0) + part_start(group, task.part), offset = first;
        Int stop = start_key(group, 0) + part_start(group, task.part + 1);
        auto fill = [&](Tile& tile, Int limit) {
            Int count = std::min<Int>(kTileKeys, limit - first);
            for (Int key = 0; key < count;) {
                for (; offset >= extent->length; ++extent) offset -= extent->length;
                Int run = std::min(count - key, extent->length - offset);
                const Stored* start = keys + (extent->first_slot + offset) * entries_.entry_size();
                for (Int i = 0; i < run; ++i, start += entries_.entry_size()) tile.keys[key + i] = start;
                std::fill_n(tile.turns + key, run, layout_.turns + extent->turn * entries_.head_dim);
                if (run < count) fetch(tile.turns[key], entries_.head_dim);
                key += run, offset += run;
            }
            std::fill(tile.keys + count, std::end(tile.keys), tile.keys[count - 1]);
            std::fill(tile.turns + count, std::end(tile.turns), tile.turns[count - 1]);
            tile.first = first, tile.count = count, first += count;
        };
        Tile tiles[2], *tile = tiles, *next = tiles + 1;
        for (fill(*tile, stop); first < stop; std::swap(tile, next)) {
            fill(*next, stop);
            softmax.add(*tile, *next);
        }
        Int last_stop = stop_key(group, group.columns - 1);
        if (stop < last_stop) fill(*next, last_stop);  // as a rule, this thread's next task starts there
        softmax.add(*tile, stop < last_stop ? *next : *tile);
        softmax.finish();
    }

    void merge(const Group& group, Int layer, float* partials, float* out) const {
        Int dim = entries_.padded_dim(), step = part_floats(group);
        for (Int column = 0; column < group.columns; ++column, partials += partial_floats(dim)) {
            float* to = out + offset_of(group, column, entries_.heads * entries_.head_dim);
            const float* sinks = entries_.sinks;
            float sink = sinks ? sinks[layer * entries_.heads + head_of(group, column)] * kLog2E : kNoScore;
            float most = sink;
            for (Int part = 0; part < group.parts; ++part) most = std::max(most, partials[part * step + dim]);
            float total = sinks ? std::exp2(sink - most) : 0;
            for (Int part = 0; part < group.parts; ++part) {  // the first partial gathers them all
                const float* partial = partials + part * step;
                float weight = partial[dim] == most ? 1 : std::exp2(partial[dim] - most);
                total += weight * partial[dim + 1];
                for (Int d = 0; d < dim; d += kLanes)
                    store(partials + d,
                          multiply_add(splat(weight), load(partial + d), part ? load(partials + d) : Floats{}));
            }
            scale_head(partials, entries_.head_dim, 1 / total, to);
        }
    }

    Threads& threads_;
    const Entries& entries_;
    const Layout& layout_;
    Int sharing_;  // query heads to a key head
    Int partial_floats_ = 0;
    std::vector<Group> groups_;
    std::vector<Task> tasks_;
};
