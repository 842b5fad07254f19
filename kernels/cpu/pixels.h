// Vectors of RGB pixels, one to a lane, with red in the lowest byte.
#pragma once

#include "kernels/cpu/simd.h"

namespace fgvc::FGVC_ISA {

#if defined(__AVX2__)
// Byte shuffles between four packed pixels and four lanes. Bytes cannot leave their 16, so whole words move as well.
FGVC_INLINE BitVec shuffle_bytes(BitVec v, __m128i order) {
#if defined(__AVX512F__)
  return BitVec(_mm512_shuffle_epi8(__m512i(v), _mm512_broadcast_i32x4(order)));
#else
  return BitVec(_mm256_shuffle_epi8(__m256i(v), _mm256_broadcastsi128_si256(order)));
#endif
}
#endif

FGVC_INLINE BitVec load_pixels(const uint8_t* from, int count) {
#if defined(__AVX2__)
  if (count == kLanes) {
    // Two loads of exactly the pixels' bytes: a masked one would wait for the neighbouring store.
#if defined(__AVX512F__)
    const Vec first = Vec(_mm512_castsi256_si512(_mm256_loadu_si256((const __m256i*)from)));
    const Vec rest = Vec(_mm512_castsi128_si512(_mm_loadu_si128((const __m128i*)(from + 32))));
#else
    const Vec first = Vec(_mm256_castsi128_si256(_mm_loadu_si128((const __m128i*)from)));
    const Vec rest = Vec(_mm256_castsi128_si256(_mm_loadl_epi64((const __m128i*)(from + 16))));
#endif
    const IntVec word = lane_indices() - lane_indices() / 4;
    const Vec words = permute(first, rest, word < kLanes / 2 ? word : word + kLanes / 2);
    return shuffle_bytes(BitVec(words), _mm_setr_epi8(0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1, 9, 10, 11, -1));
  }
#endif
  BitVec pixels = {};
  for (int i = 0; i < count; ++i) pixels[i] = from[3 * i] | from[3 * i + 1] << 8 | from[3 * i + 2] << 16;
  return pixels;
}

FGVC_INLINE void store_pixels(uint8_t* to, BitVec pixels, int count) {
#if defined(__AVX2__)
  if (count == kLanes) {
    const BitVec words = shuffle_bytes(pixels, _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1));
    const Vec packed = permute(Vec(words), lane_indices() + lane_indices() / 3);
    return void(std::memcpy(to, &packed, 3 * kLanes));
  }
#endif
  for (int i = 0; i < count; ++i) {
    for (int c = 0; c < 3; ++c) to[3 * i + c] = uint8_t(pixels[i] >> 8 * c);
  }
}

FGVC_INLINE BitVec gather(const uint32_t* pixels, IntVec index) {
#if defined(__AVX512F__)
  return BitVec(_mm512_i32gather_epi32(__m512i(index), pixels, 4));
#else
  BitVec picked;
  for (int i = 0; i < kLanes; ++i) picked[i] = pixels[index[i]];
  return picked;
#endif
}

FGVC_INLINE Vec channel(BitVec pixels, int c) { return to_float(IntVec(pixels >> 8 * c & 255)); }

// The pixels whose channel c is value(c), from 0 to 255 and truncated.
template <class Value>
FGVC_INLINE BitVec from_channels(Value value) {
  const auto byte = [&](int c)
                        FGVC_INLINE_LAMBDA { return BitVec(__builtin_convertvector(value(c), IntVec)) << 8 * c; };
  return byte(0) | byte(1) | byte(2);
}

}  // namespace fgvc::FGVC_ISA
