// The functions that Python calls. library.py mirrors their signatures and the structures they take.
#include "decoder.h"
#include "experts.h"

#pragma GCC visibility push(default)
extern "C" {

Int akv_lanes() { return kLanes; }

const char* akv_level() {
#if defined(__AVX512F__) && AKV_LANES == 16
    return kDot ? "AVX-512 BF16" : "AVX-512";
#elif defined(__AVX2__) && AKV_LANES == 8
    return "AVX2";
#elif defined(__ARM_NEON) && AKV_LANES == 4
    return "NEON";
#else
    return kDot ? "portable BF16" : "portable";
#endif
}

void* akv_start_threads(Int count) { return new Threads(int(count)); }
void akv_stop_threads(Threads* threads) { delete threads; }

Int akv_packed_bytes(Threads* threads, const Stored* weight, Int outputs, Int inputs, Int is_int8) {
    return (is_int8 ? Int8Panels::bytes : StoredPanels::bytes)(*threads, weight, outputs, inputs);
}

void akv_pack(Threads* threads, const Stored* weight, Int outputs, Int inputs, Int is_int8, void* panels) {
    (is_int8 ? Int8Panels::pack : StoredPanels::pack)(*threads, weight, outputs, inputs, panels);
}

void akv_linear(Threads* threads, const Linear* linear, const float* x, Int rows, float* y) {
    apply_linear(*threads, *linear, {}, x, linear->inputs, rows, Output::kSet, y, linear->outputs);
}

void akv_experts(Threads* threads, const Linear* experts, Int expert_count, const Int* choices, Int choice_count,
                 const float* x, Int choices_per_row, float* y) {
    apply_experts(*threads, experts, expert_count, choices, choice_count, {}, x, experts->inputs, choices_per_row,
                  Output::kSet, y);
}

void akv_attend(Threads* threads, const Entries* entries, const Layout* layout, Int layer, const float* queries,
                const float* keys, const float* values, double scale, float* out) {
    Int key_size = entries->kv_heads * entries->head_dim;
    threads->for_each(layout->row_count, [&](Int row) {
        write_entry(*entries, layer, layout->slots[row], keys + row * key_size, values + row * key_size);
    });
    Attention(*threads, *entries, *layout).run(layer, queries, entries->heads * entries->head_dim, float(scale), out);
}

void akv_decode(Threads* threads, const Decoder* model, const Entries* entries, const Layout* layout,
                const States* states, const Int* tokens, const float* turns, const Int* wanted, Int wanted_count,
                float* logits) {
    decode(*threads, *model, *entries, *layout, *states, tokens, turns, {wanted, wanted + wanted_count}, logits);
}
}
#pragma GCC visibility pop
