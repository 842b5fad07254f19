// The inner loop of every matrix product. It broadcasts the words of a few rows of one factor, and multiplies them by
// vectors that run across the rows of the other. A word is a float, or two bfloat16 where the processor multiplies
// pairs.
#pragma once

#include "kernels/cpu/matrix.h"

namespace fgvc::FGVC_ISA {

// The accumulators are kStripRows × kTileVectors registers.
constexpr int kTileVectors = kLanes == 16 ? 2 : 3;
constexpr int kStripRows = kLanes == 16 ? 8 : 4;
constexpr int kTile = kTileVectors * kLanes;

// Whether factors of these dtypes are multiplied in pairs.
constexpr bool is_paired([[maybe_unused]] DType a, [[maybe_unused]] DType b) {
#if defined(__AVX512BF16__)
  return a == DType::bfloat16 && b == DType::bfloat16;
#else
  return false;
#endif
}

// Whether `matrix` is already rows of words, which can be broadcast from where they are.
inline bool is_rows_of_words(const Matrix& matrix, bool paired) {
  if (matrix.column_stride != 1) return false;
  if (!paired) return matrix.dtype == DType::float32;
  return (matrix.columns | matrix.row_stride) % 2 == 0 && uintptr_t(matrix.data) % 4 == 0;
}

template <bool paired>
FGVC_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(__AVX512BF16__)
  if constexpr (paired) return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#endif
  return fma(a, b, sum);
}

// sums[i] += rows[i][k] · the vectors at `panel`.
template <bool paired, int height, int vectors, class Rows>
FGVC_INLINE void multiply_word(Vec (&sums)[height][vectors], const Rows& rows, int64_t k, const float* panel) {
#pragma GCC unroll 16
  for (int i = 0; i < height; ++i) {
#pragma GCC unroll 3
    for (int j = 0; j < vectors; ++j) {
      sums[i][j] = multiply_add<paired>(splat(rows[i][k]), load(panel + j * kLanes), sums[i][j]);
    }
  }
}

// The broadcast factor: word k of row i is first[i·row_stride + k·step].
struct Strip {
  const float* first;
  int64_t rows, row_stride, step;
};

// One cache line to prefetch per word of depth, which hides the wait for the next block behind this one's arithmetic.
struct Lookahead {
  uintptr_t address = 0;  // 0 for none
  int64_t step = 0;
};

// A matrix repacked as panels of kTile rows, each stored depth-major.
class Panels {
 public:
  Panels(int64_t max_rows, int64_t depth, bool paired)
      : paired_(paired), words_(paired ? ceil_div(depth, 2) : depth), memory_(round_up(max_rows, kTile) * words_) {}

  // Packs the panels [first, last) of `matrix`; by default all.
  void pack(const Matrix& matrix, int64_t first = 0, int64_t last = INT64_MAX);

  // `row` is a multiple of kStripRows, and `rows` are left from there on.
  Strip strip(int64_t row, int64_t rows) const { return {panel(row / kTile) + row % kTile, rows, 1, kTile}; }

  // out[i·stride + j] = strip[i] · this[row + j], for up to kStripRows values of i and `count` ≤ kTile of j, rounded up
  // to whole vectors. `row` is a multiple of kTile.
  void multiply(const Strip& strip, int64_t row, int64_t count, float* out, int64_t stride, Lookahead ahead = {}) const;

  int64_t words() const { return words_; }

 private:
  float* panel(int64_t index) const { return memory_ + index * words_ * kTile; }

  bool paired_;
  int64_t words_;  // per row
  Scratch memory_;
};

}  // namespace fgvc::FGVC_ISA
