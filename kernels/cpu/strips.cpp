#include "kernels/cpu/strips.h"

namespace fgvc::FGVC_ISA {
namespace {

template <bool paired>
FGVC_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(__AVX512BF16__)
  if constexpr (paired) return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#endif
  return fma(a, b, sum);
}

template <bool paired, int vectors = kTileVectors>
void multiply_strip(const Strip& strip, const float* panel, int64_t words, int64_t count, float* out, int64_t stride,
                    Lookahead ahead) {
  if constexpr (vectors > 1) {
    if (count <= (vectors - 1) * kLanes)
      return multiply_strip<paired, vectors - 1>(strip, panel, words, count, out, stride, ahead);
  }
  const float* rows[kStripRows];
#pragma GCC unroll 8
  for (int i = 0; i < kStripRows; ++i) rows[i] = strip.first + std::min<int64_t>(i, strip.rows - 1) * strip.row_stride;
  if (!ahead.address) ahead = {uintptr_t(panel), 0};

  Vec sums[kStripRows][vectors] = {};
  for (int64_t k = 0, step = strip.step, end = words * step; k != end; k += step, panel += kTile) {
    prefetch(reinterpret_cast<const char*>(ahead.address), 0);
    ahead.address += ahead.step;
#pragma GCC unroll 8
    for (int i = 0; i < kStripRows; ++i) {
#pragma GCC unroll 3
      for (int j = 0; j < vectors; ++j) {
        sums[i][j] = multiply_add<paired>(splat(rows[i][k]), load(panel + j * kLanes), sums[i][j]);
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kStripRows; ++i) {
#pragma GCC unroll 3
    for (int j = 0; j < vectors; ++j) store(out + i * stride + j * kLanes, sums[i][j]);
  }
}

// Packs a bfloat16 block [depth, rows] whose rows are contiguous: each word gets two consecutive depths.
void interleave(const Matrix& block, float* words) {
  const BFloat16* from = static_cast<const BFloat16*>(block.data);
  const int64_t stride = block.row_stride, depth = block.rows, rows = block.columns;
  for (int64_t k = 0; k < depth; k += 2, from += 2 * stride, words += kTile) {
    for_vectors(rows, [&](int64_t j, auto n) FGVC_INLINE_LAMBDA {
      prefetch(from + j, depth * stride), prefetch(from + j, (depth + 1) * stride);
      store_bits(words + j,
                 load_bits(from + j, n) | (k + 1 < depth ? load_bits(from + stride + j, n) << 16 : BitVec{}));
    });
  }
}

}  // namespace

void Panels::multiply(const Strip& strip, int64_t row, int64_t count, float* out, int64_t stride,
                      Lookahead ahead) const {
  constexpr bool kCanPair = is_paired(DType::bfloat16, DType::bfloat16);
  (paired_ ? multiply_strip<kCanPair> : multiply_strip<false>)(strip, panel(row / kTile), words_, count, out, stride,
                                                               ahead);
}

void Panels::pack(const Matrix& matrix, int64_t first, int64_t last) {
  last = std::min(last, ceil_div(matrix.rows, kTile));
  const bool moves_words = !paired_ || is_rows_of_words(matrix, paired_);
  const Matrix source = paired_ && moves_words
                            ? Matrix{matrix.data, DType::float32, matrix.rows, words_, matrix.row_stride / 2, 1}
                            : matrix;

  // A row-major source is read a panel at a time, a column-major one a few columns at a time.
  constexpr int64_t kFewColumns = 32;
  const int64_t chunk = source.column_stride == 1 && moves_words ? source.columns : kFewColumns;
  for (int64_t column = 0; column < source.columns; column += chunk) {
    for (int64_t index = first; index < last; ++index) {
      Matrix block = source.block(index * kTile, column, kTile, chunk).t();
      if (moves_words) {
        read_block(block, panel(index) + column * kTile, kTile);
        continue;
      }
      BFloat16 turned[kFewColumns * kTile];
      if (block.column_stride != 1) {  // row-major, but with pairs that straddle words
        alignas(64) float values[kFewColumns * kTile + kLanes];
        read_block(block, values, kTile);
        block = {turned, DType::bfloat16, block.rows, block.columns, kTile, 1};
        write_block(values, kTile, block);
      }
      interleave(block, panel(index) + column / 2 * kTile);
    }
  }
}

}  // namespace fgvc::FGVC_ISA
