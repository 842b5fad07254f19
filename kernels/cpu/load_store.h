// load(p, count) and store(p, v, count): the first `count` elements of any type, as floats. Other lanes load as 0.
#pragma once

#include <stdexcept>

#include "kernels/cpu/simd.h"
#include "kernels/tensor.h"

namespace fgvc::FGVC_ISA {

// Each element's bits, zero-extended to a lane.
template <class T>
FGVC_INLINE BitVec load_bits(const T* from, int count = kLanes) {
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 4) return BitVec(_mm512_maskz_loadu_epi32(mask, from));
  if constexpr (sizeof(T) == 2) return BitVec(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, from)));
  if constexpr (sizeof(T) == 1) return BitVec(_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(mask, from)));
#else
#if defined(__AVX2__)
  if (count == kLanes) {
    if constexpr (sizeof(T) == 2) return BitVec(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from)));
    if constexpr (sizeof(T) == 1) return BitVec(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)));
  } else if constexpr (sizeof(T) == 4) {
    return BitVec(_mm256_maskload_epi32((const int*)from, __m256i(first_lanes(count))));
  }
#endif
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t> >;
  if (count == kLanes) {
    typedef Bits Packed __attribute__((vector_size(sizeof(T) * kLanes)));
    Packed packed;
    std::memcpy(&packed, from, sizeof packed);
    return __builtin_convertvector(packed, BitVec);
  }
  BitVec bits = {};
  for (int i = 0; i < count; ++i) bits = lane_indices() == i ? BitVec{} + __builtin_bit_cast(Bits, from[i]) : bits;
  return bits;
#endif
}

// Each lane must fit the element type.
template <class T>
FGVC_INLINE void store_bits(T* to, BitVec bits, int count = kLanes) {
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_epi32(to, mask, __m512i(bits));
  if constexpr (sizeof(T) == 2) _mm256_mask_storeu_epi16(to, mask, _mm512_cvtepi32_epi16(__m512i(bits)));
  if constexpr (sizeof(T) == 1) _mm_mask_storeu_epi8(to, mask, _mm512_cvtepi32_epi8(__m512i(bits)));
#else
  const auto write = [&](auto packed) FGVC_INLINE_LAMBDA {
    if (count == kLanes) return void(std::memcpy(to, &packed, sizeof(T) * kLanes));
    T elements[sizeof packed / sizeof(T)];
    std::memcpy(elements, &packed, sizeof packed);
#pragma GCC unroll 8
    for (int i = 0; i < kLanes - 1; ++i) {
      if (i < count) to[i] = elements[i];
    }
  };
  if constexpr (sizeof(T) == 4) {
    write(bits);
  } else {
#if defined(__AVX2__)
    const __m128i words =
        _mm_packus_epi32(_mm256_castsi256_si128(__m256i(bits)), _mm256_extracti128_si256(__m256i(bits), 1));
    write(sizeof(T) == 2 ? words : _mm_packus_epi16(words, words));
#else
    typedef std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t> Packed
        __attribute__((vector_size(sizeof(T) * kLanes)));
    write(__builtin_convertvector(bits, Packed));
#endif
  }
#endif
}

FGVC_INLINE Vec from_half(BitVec bits) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(bits)));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(
      _mm_packus_epi32(_mm256_castsi256_si128(__m256i(bits)), _mm256_extracti128_si256(__m256i(bits), 1)));
#else
  const Vec magnitude = Vec((bits & 0x7fff) << 13) * 0x1p112f;  // moves the exponent's bias, subnormals included
  return with_sign_of(magnitude >= 0x1p16f ? Vec(BitVec(magnitude) | 0x7f800000) : magnitude, Vec(bits << 16));
#endif
}

FGVC_INLINE BitVec to_half(Vec v) {
#if defined(__AVX512F__)
  return BitVec(_mm512_cvtepu16_epi32(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)));
#elif defined(__AVX2__)
  return BitVec(_mm256_cvtepu16_epi32(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)));
#else
  const Vec magnitude = abs(v);
  const BitVec bits = BitVec(magnitude);
  const BitVec normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const BitVec subnormal = BitVec(magnitude + 0.5f) - BitVec(splat(0.5f));  // the addition does the rounding
  const BitVec special = v != v ? BitVec{} + 0x7e00 : BitVec{} + 0x7c00;
  return (magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : special) | (BitVec(v) >> 16 & 0x8000);
#endif
}

FGVC_INLINE BitVec to_bfloat16(Vec v) {
  const BitVec bits = BitVec(v);
  return v != v ? BitVec{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}

// Integer elements hold indices, so they are never negative.
template <class T>
FGVC_INLINE Vec load(const T* from, int count = kLanes) {
  const BitVec bits = load_bits(from, count);
  if constexpr (std::is_same_v<T, float>) return Vec(bits);
  if constexpr (std::is_same_v<T, BFloat16>) return Vec(bits << 16);
  if constexpr (std::is_same_v<T, Half>) return from_half(bits);
  if constexpr (std::is_integral_v<T>) return to_float(IntVec(bits));
}

template <class T>
FGVC_INLINE void store(T* to, Vec v, int count = kLanes) {
  if constexpr (std::is_same_v<T, float>) store_bits(to, BitVec(v), count);
  if constexpr (std::is_same_v<T, Half>) store_bits(to, to_half(v), count);
  if constexpr (std::is_integral_v<T>) store_bits(to, BitVec(__builtin_convertvector(v, IntVec)), count);
  if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(__AVX512BF16__)
    _mm256_mask_storeu_epi16(to, __mmask16((1u << count) - 1), __m256i(_mm512_cvtneps_pbh(v)));
#else
    store_bits(to, to_bfloat16(v), count);
#endif
  }
}

// A whole vector, to an address aligned to it, bypassing the caches where the processor can. Call end_streaming after.
template <class T>
FGVC_INLINE void stream(T* to, Vec v) {
#if defined(__AVX2__)
  alignas(64) T packed[kLanes];
  store(packed, v);
  if constexpr (sizeof packed == 16) _mm_stream_si128((__m128i*)to, *(const __m128i*)packed);
  if constexpr (sizeof packed == 32) _mm256_stream_si256((__m256i*)to, *(const __m256i*)packed);
#if defined(__AVX512F__)
  if constexpr (sizeof packed == 64) _mm512_stream_si512((__m512i*)to, *(const __m512i*)packed);
#endif
#else
  store(to, v);
#endif
}

FGVC_INLINE void end_streaming() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

// Starts fetching the element `ahead` of `at`, which need not exist, into the second-level cache.
template <class T>
FGVC_INLINE void prefetch(const T* at, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(at) + ahead * sizeof(T)), 0, 2);
}

// Each calls `body` with the typed pointer of a view that has `data` and `dtype`.
template <class View, class Body>
FGVC_INLINE void visit_floats(const View& view, Body body) {
  if (view.dtype == DType::float32) return body(static_cast<float*>(view.data));
  if (view.dtype == DType::bfloat16) return body(static_cast<BFloat16*>(view.data));
  if (view.dtype == DType::float16) return body(static_cast<Half*>(view.data));
  throw std::invalid_argument("expected float32, bfloat16 or float16 elements");
}

template <class View, class Body>
FGVC_INLINE void visit_indices(const View& view, Body body) {
  if (view.dtype == DType::uint8) return body(static_cast<uint8_t*>(view.data));
  if (view.dtype == DType::int16) return body(static_cast<int16_t*>(view.data));
  throw std::invalid_argument("expected uint8 or int16 elements");
}

}  // namespace fgvc::FGVC_ISA
