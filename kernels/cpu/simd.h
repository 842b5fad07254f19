// Float vectors of the width that this file is compiled for, on the GCC and Clang vector extensions.
// Every element type loads as floats and stores from floats, so kernels compute in float32 throughout.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FGVC_INLINE [[gnu::always_inline]] inline
#define FGVC_INLINE_LAMBDA __attribute__((always_inline))

namespace fgvc::FGVC_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using BitVec = uint32_t __attribute__((vector_size(4 * kLanes)));

enum class BFloat16 : uint16_t {};
enum class Half : uint16_t {};

constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// ---- Lanes ----

using AllLanes = std::make_integer_sequence<int, kLanes>;

template <int... lane>
FGVC_INLINE IntVec lane_indices(std::integer_sequence<int, lane...>) {
  return IntVec{lane...};
}
FGVC_INLINE IntVec lane_indices() { return lane_indices(AllLanes{}); }
FGVC_INLINE IntVec first_lanes(int count) { return lane_indices() < count; }
FGVC_INLINE Vec splat(float value) { return value - Vec{}; }
FGVC_INLINE Vec to_float(IntVec v) { return __builtin_convertvector(v, Vec); }

// Lane i of the result is lane index[i] of the concatenation of `low` and `high`.
FGVC_INLINE Vec permute(Vec low, Vec high, IntVec index) {
#if defined(__clang__)
  Vec out;
  for (int i = 0; i < kLanes; ++i) out[i] = (index[i] & kLanes ? high : low)[index[i] & (kLanes - 1)];
  return out;
#else
  return __builtin_shuffle(low, high, index);
#endif
}

FGVC_INLINE Vec permute(Vec v, IntVec index) { return permute(v, v, index); }

FGVC_INLINE void transpose(Vec (&rows)[kLanes]) {
  const IntVec lane = lane_indices();
  // Each round swaps the off-diagonal blocks of every 2×2 arrangement of `block`-wide blocks.
#pragma GCC unroll 4
  for (int block = 1; block < kLanes; block *= 2) {
    const IntVec upper = (lane & block) != 0 ? lane - block + kLanes : lane;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i & block) continue;
      const Vec a = rows[i], b = rows[i + block];
      rows[i] = permute(a, b, upper);
      rows[i + block] = permute(a, b, upper + block);
    }
  }
}

// ---- Arithmetic ----

// a·b + c. The build turns contraction off, so this is the only place where a product stays unrounded.
FGVC_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Both return `b` if either is NaN.
FGVC_INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}
FGVC_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

FGVC_INLINE Vec abs(Vec v) { return Vec(BitVec(v) & 0x7fffffff); }
FGVC_INLINE Vec with_sign_of(Vec magnitude, Vec sign) { return Vec(BitVec(magnitude) | (BitVec(sign) & 0x80000000)); }

FGVC_INLINE Vec sqrt(Vec v) {
  for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
}

// For x ≤ 88. Results too small for a normal float are 0, and NaN stays NaN.
FGVC_INLINE Vec exp(Vec x) {
  const Vec rounder = splat(0x1.8p23f);  // adding it leaves an integer in the low mantissa bits
  const Vec shifted = fma(x, splat(1.44269504f), rounder);
  const Vec twos = shifted - rounder;
  const Vec r = fma(twos, splat(2.12194440e-4f), fma(twos, splat(-0.693359375f), x));  // x − twos·ln 2
  Vec series = splat(8.2903149e-3f);  // minimax on ±ln(2)/2, relative error 2e-7
  for (float c : {4.1897930e-2f, 1.6667636e-1f, 4.9999149e-1f, 9.9999970e-1f, 1.0f}) series = fma(series, r, splat(c));
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-87), _CMP_NLT_UQ), series, twos);
#else
  return x < -87 ? Vec{} : series * Vec((BitVec(shifted) + 127) << 23);
#endif
}

// log(1 + x) for x in [0, 1], as 2·atanh(x / (2 + x)).
FGVC_INLINE Vec log1p_unit(Vec x) {
  const Vec z = x / (2 + x), square = z * z;
  Vec series = splat(1.0f / 13);
  for (float c : {1.0f / 11, 1.0f / 9, 1.0f / 7, 1.0f / 5, 1.0f / 3, 1.0f}) series = fma(series, square, splat(c));
  return 2 * z * series;
}

FGVC_INLINE Vec sigmoid(Vec x) {
  const Vec decay = exp(-abs(x));
  return (x < 0 ? decay : splat(1)) / (1 + decay);
}

template <class V, class Combine>
FGVC_INLINE auto fold_lanes(V v, Combine combine) {
#pragma GCC unroll 4
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    v = combine(v, V(permute(Vec(v), lane_indices() ^ distance)));
  }
  return v[0];
}
FGVC_INLINE float lane_sum(Vec v) {
  return fold_lanes(v, [](Vec a, Vec b) { return a + b; });
}
FGVC_INLINE float lane_max(Vec v) {
  return fold_lanes(v, [](Vec a, Vec b) { return max(a, b); });
}
FGVC_INLINE int32_t lane_max(IntVec v) {
  return fold_lanes(v, [](IntVec a, IntVec b) { return a > b ? a : b; });
}
FGVC_INLINE int32_t lane_min(IntVec v) {
  return fold_lanes(v, [](IntVec a, IntVec b) { return a < b ? a : b; });
}

// ---- Loops ----

using Full = std::integral_constant<int, kLanes>;

// Calls body(start, count) over [0, length). `count` is a compile-time constant for whole vectors.
template <class Body>
FGVC_INLINE void for_vectors(int64_t length, Body body) {
  int64_t start = 0;
  for (; start + kLanes <= length; start += kLanes) body(start, Full{});
  if (start < length) body(start, int(length - start));
}

// The same for a body that may run twice on an element: it steps back rather than use a slow partial vector.
template <class Body>
FGVC_INLINE void for_overlapping_vectors(int64_t length, Body body) {
  if (length < kLanes) return body(int64_t{0}, int(length));
  for (int64_t start = 0; start < length - kLanes; start += kLanes) body(start, Full{});
  body(length - kLanes, Full{});
}

}  // namespace fgvc::FGVC_ISA
