// The vector layer. The inner loops are written once over it, and the compiler's flags choose the level.
//
//   AKV_BFLOAT16   1 keeps weights and cache entries in bfloat16, 0 in float32. Sums are float32 in both.
//   AKV_LANES      forces a vector width, and AKV_DOT the bfloat16 dot product, whether or not the CPU has them.
//                  That is slow, and lets any machine test every level's logic.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>
#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#ifndef AKV_LANES
#if defined(__AVX512F__)
#define AKV_LANES 16
#elif defined(__AVX2__)
#define AKV_LANES 8
#else
#define AKV_LANES 4
#endif
#endif

#if defined(__AVX512BF16__) && AKV_LANES == 16
#define AKV_DOT 1
#elif !defined(AKV_DOT)
#define AKV_DOT 0
#endif

#define AKV_INLINE inline __attribute__((always_inline))
// A loop with no loop left in it, so that the arrays it indexes can live in registers.
#define AKV_UNROLLED(name, count) _Pragma("GCC unroll 16") for (int name = 0; name < (count); ++name)

using Int = int64_t;

constexpr int kLanes = AKV_LANES;
constexpr int kPair = 2 * kLanes;  // stored numbers are read two vectors at a time
constexpr bool kDot = AKV_DOT && AKV_BFLOAT16;
#if AKV_LANES == 16 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
constexpr float kLog2E = 1.44269504088896341f;

typedef float Floats __attribute__((vector_size(4 * kLanes), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes), may_alias));
typedef int32_t Integers __attribute__((vector_size(4 * kLanes), may_alias));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes), may_alias));

constexpr Int divide_up(Int value, Int step) { return (value + step - 1) / step; }
constexpr Int round_up(Int value, Int step) { return divide_up(value, step) * step; }

template <class Vector = Floats>
AKV_INLINE Vector load(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
}

template <class Vector>
AKV_INLINE void store(void* to, Vector vector) {
    std::memcpy(to, &vector, sizeof vector);
}

AKV_INLINE void fetch(const float* from, Int count) {
    for (Int at = 0; at < count; at += 16) __builtin_prefetch(from + at);
}

// For a vector that several instructions read. GCC would load it again in each, and the loads would set the pace.
template <class Vector>
AKV_INLINE Vector in_register(Vector vector) {
#if (defined(__AVX512F__) && AKV_LANES == 16) || (defined(__AVX__) && AKV_LANES == 8)
    asm("" : "+v"(vector));
#endif
    return vector;
}

AKV_INLINE Floats splat(float value) { return value - Floats{}; }

// a * b + c. Left to itself, GCC declines to fuse in some loops when it tunes for Zen.
AKV_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__) && AKV_LANES == 16
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__) && AKV_LANES == 8
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
}

AKV_INLINE Floats maximum(Floats a, Floats b) {
#if defined(__AVX512F__) && AKV_LANES == 16
    return _mm512_max_ps(a, b);
#elif defined(__AVX__) && AKV_LANES == 8
    return _mm256_max_ps(a, b);
#else
    return a > b ? a : b;
#endif
}

// 2^x for x below 128, to about one part in 10^7, and exactly 0 from -127 down.
AKV_INLINE Floats power_of_two(Floats x) {
    constexpr float kRounder = 12582912.f + 127.f;  // adding it leaves round(x) + 127 in the lowest bits
    x = maximum(splat(-127.f), x);
    Floats rounded = x + kRounder;
    Floats fraction = x - (rounded - kRounder);
    constexpr float kTerms[] = {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.f};
    Floats series = splat(1.5403530e-4f);  // ln(2)^n / n!, from n = 6 down
    AKV_UNROLLED(term, 6) series = multiply_add(series, fraction, splat(kTerms[term]));
    return series * (Floats)((Words)rounded << 23);
}

// The same to one part in 10^4, for a result that will be rounded to bfloat16.
AKV_INLINE Floats rough_power_of_two(Floats x) {
#if defined(__AVX512DQ__) && AKV_LANES == 16
    Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC), series = splat(0.07706704f);
    constexpr float kTerms[] = {0.22764499f, 0.69511679f, 1.f};  // for the least relative error from 0 to 1
    AKV_UNROLLED(term, 3) series = multiply_add(series, fraction, splat(kTerms[term]));
    return _mm512_scalef_ps(series, x);
#else
    return power_of_two(x);
#endif
}

// To a few parts in 10^7. Near 0 it is a series, since the quotient would lose its digits there.
AKV_INLINE Floats hyperbolic_tangent(Floats x) {
    constexpr float kTerms[] = {-17.f / 315, 2.f / 15, -1.f / 3, 1.f};
    Floats square = x * x, series = splat(62.f / 2835);
    AKV_UNROLLED(term, 4) series = multiply_add(series, square, splat(kTerms[term]));
    Floats growth = power_of_two(-maximum(splat(-64.f), x * (-2 * kLog2E)));
    return square < 0.09f ? x * series : (growth - 1.f) / (growth + 1.f);
}

AKV_INLINE float sum_of_lanes(Floats vector) {
    float sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += vector[lane];
    return sum;
}

// Runs of kStep lanes from a and b in turn: their even runs if kWhich is 0, or else their odd ones. Single lanes come
// from the first or the second half of each four instead, since every CPU has an instruction for that.
template <int kStep, int kWhich, int... kLane>
AKV_INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
    constexpr auto source = [](int lane) {
        int within = kStep == 1 ? (lane & ~3) + lane % 4 / 2 + 2 * kWhich : (lane & ~kStep) + kStep * kWhich;
        return within + (lane & kStep ? kLanes : 0);
    };
#if defined(__clang__)
    return __builtin_shufflevector(a, b, source(kLane)...);
#else
    return __builtin_shuffle(a, b, Integers{source(kLane)...});
#endif
}

template <int kStep = kLanes / 2>
AKV_INLINE float maximum_of_lanes(Floats vector) {
    if constexpr (kStep == 1) {
        return std::max(vector[0], vector[1]);
    } else {
        Floats others = interleave<kStep, 1>(vector, vector, std::make_integer_sequence<int, kLanes>{});
        return maximum_of_lanes<kStep / 2>(maximum(vector, others));
    }
}

AKV_INLINE bool any_above(Floats vector, float bound) {
#if defined(__AVX512F__) && AKV_LANES == 16
    return _mm512_cmp_ps_mask(vector, splat(bound), _CMP_GT_OQ);
#elif defined(__AVX__) && AKV_LANES == 8
    return _mm256_movemask_ps((Floats)(vector > bound));
#else
    return maximum_of_lanes(vector) > bound;
#endif
}

// Of kLanes vectors, in place. It only moves bits.
template <int kStep = 1>
AKV_INLINE void transpose(Floats* vectors) {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
    AKV_UNROLLED(i, kLanes) {
        if (i & kStep) continue;
        Floats a = vectors[i], b = vectors[i + kStep];
        vectors[i] = interleave<kStep, 0>(a, b, lanes), vectors[i + kStep] = interleave<kStep, 1>(a, b, lanes);
    }
    if constexpr (kStep == 2)
        AKV_UNROLLED(four, kLanes / 4) std::swap(vectors[4 * four + 1], vectors[4 * four + 2]);
    if constexpr (2 * kStep < kLanes) transpose<2 * kStep>(vectors);
}

// Two vectors in one, each lane holding two bfloat16 numbers, rounded to nearest even.
AKV_INLINE Words narrow(Floats low, Floats high) {
#if defined(__AVX512BF16__) && AKV_LANES == 16
    Words order;
    AKV_UNROLLED(lane, kLanes) order[lane] = lane | (kLanes + lane) << 16;
    return (Words)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(high, low));
#else
    auto round = [](Words bits) { return bits + 0x7fffu + (bits >> 16 & 1u); };
    return round((Words)low) >> 16 | (round((Words)high) & 0xffff0000u);
#endif
}

AKV_INLINE Floats widen_low(Words pairs) { return (Floats)(pairs << 16); }
AKV_INLINE Floats widen_high(Words pairs) { return (Floats)(pairs & 0xffff0000u); }

// sum + a.low * b.low + a.high * b.high, in each lane.
AKV_INLINE Floats multiply_add(Words a, Words b, Floats sum) {
#if defined(__AVX512BF16__) && AKV_LANES == 16
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    return sum + widen_low(a) * widen_low(b) + widen_high(a) * widen_high(b);
#endif
}

// What `multiply_add` is fastest on: floats, or with the dot product two bfloat16 numbers in the room of each.
constexpr int kPacked = kDot ? 2 : 1;
#if AKV_DOT && AKV_BFLOAT16
using Factors = Words;
AKV_INLINE Factors splat_factor(const float* from) { return load<uint32_t>(from) + Words{}; }
#else
using Factors = Floats;
AKV_INLINE Factors splat_factor(const float* from) { return splat(*from); }
#endif

AKV_INLINE Shorts low_bytes(Shorts shorts) {
    typedef uint16_t Unsigned __attribute__((vector_size(4 * kLanes)));
    return (Shorts)((Unsigned)shorts << 8) >> 8;
}

// Where the `dot_add` below expects a lane's first (0) or second (1) weight.
constexpr int short_lane(int lane, int which) {
#if defined(__aarch64__) && AKV_LANES == 4
    return which * kLanes + lane;
#else
    return 2 * lane + which;
#endif
}

// Adds to each lane the products of its two weights with two inputs, which are the same in every lane.
// Without `in_register`, GCC gathers a loop's products before it adds any, and runs out of registers.
AKV_INLINE Integers dot_add(Shorts inputs, Shorts weights, Integers sum) {
#if defined(__AVX512VNNI__) && AKV_LANES == 16
    return (Integers)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)inputs, (__m512i)weights);
#elif defined(__AVX512BW__) && AKV_LANES == 16
    return in_register(sum + (Integers)_mm512_madd_epi16((__m512i)inputs, (__m512i)weights));
#elif defined(__AVX2__) && AKV_LANES == 8
    return in_register(sum + (Integers)_mm256_madd_epi16((__m256i)inputs, (__m256i)weights));
#elif defined(__SSE2__) && AKV_LANES == 4
    return sum + (Integers)_mm_madd_epi16((__m128i)inputs, (__m128i)weights);
#elif defined(__aarch64__) && AKV_LANES == 4
    int32x4_t half = vmlal_laneq_s16((int32x4_t)sum, vget_low_s16((int16x8_t)weights), (int16x8_t)inputs, 0);
    return (Integers)vmlal_high_laneq_s16(half, (int16x8_t)weights, (int16x8_t)inputs, 1);
#else
    auto low = [](Shorts pairs) { return (Integers)((Words)pairs << 16) >> 16; };
    return sum + low(inputs) * low(weights) + ((Integers)inputs >> 16) * ((Integers)weights >> 16);
#endif
}

// In bfloat16 the two vectors of a pair are stored interleaved, so that widening is one shift or one mask.
#if AKV_BFLOAT16
using Stored = uint16_t;

AKV_INLINE void load_pair(const Stored* from, Floats& first, Floats& second) {
    Words pairs = load<Words>(from);
    first = widen_low(pairs), second = widen_high(pairs);
}

AKV_INLINE void store_pair(Stored* to, Floats first, Floats second) { store(to, narrow(first, second)); }

AKV_INLINE float widen(Stored value) {
    uint32_t bits = uint32_t(value) << 16;
    return load<float>(&bits);
}
#else
using Stored = float;

AKV_INLINE void load_pair(const Stored* from, Floats& first, Floats& second) {
    first = load(from), second = load(from + kLanes);
}

AKV_INLINE void store_pair(Stored* to, Floats first, Floats second) { store(to, first), store(to + kLanes, second); }

AKV_INLINE float widen(Stored value) { return value; }
#endif

// Aligned working memory that only grows. Its contents do not survive a call that grows it.
class Scratch {
  public:
    float* floats(Int count) {
        if (Int(lines_.size()) * 16 < count) lines_.resize(divide_up(count, 16));
        return reinterpret_cast<float*>(lines_.data());
    }
    Floats* vectors(Int count) { return reinterpret_cast<Floats*>(floats(count * kLanes)); }

  private:
    struct alignas(64) Line {
        float values[16];
    };
    std::vector<Line> lines_;
};
