#include "kernels/cpu/strips.h"

namespace fgvc::FGVC_ISA {
namespace {

// Only as many accumulators as the strip and the panel fill.
template <bool paired, int height = kStripRows, int vectors = kTileVectors>
void multiply_strip(const Strip& strip, const float* panel, int64_t words, int64_t count, float* out, int64_t stride,
                    Lookahead ahead) {
  if constexpr (height > 2) {
    if (strip.rows <= height / 2)
      return multiply_strip<paired, height / 2, vectors>(strip, panel, words, count, out, stride, ahead);
  }
  if constexpr (vectors > 1) {
    if (count <= (vectors - 1) * kLanes)
      return multiply_strip<paired, height, vectors - 1>(strip, panel, words, count, out, stride, ahead);
  }
  const float* rows[height];
#pragma GCC unroll 8
  for (int i = 0; i < height; ++i) rows[i] = strip.first + std::min<int64_t>(i, strip.rows - 1) * strip.row_stride;
  if (!ahead.address) ahead = {uintptr_t(panel), 0};

  Vec sums[height][vectors] = {};
  for (int64_t k = 0, step = strip.step, end = words * step; k != end; k += step, panel += kTile) {
    prefetch(reinterpret_cast<const char*>(ahead.address), 0);
    ahead.address += ahead.step;
    multiply_word<paired>(sums, rows, k, panel);
  }
#pragma GCC unroll 8
  for (int i = 0; i < height; ++i) {
#pragma GCC unroll 3
    for (int j = 0; j < vectors; ++j) store(out + i * stride + j * kLanes, sums[i][j]);
  }
}

// Packs a block of at most kTile bfloat16 rows, two consecutive depths to a word.
void pack_pairs(const Matrix block, float* words) {
  const BFloat16* from = static_cast<const BFloat16*>(block.data);
  const int64_t depth = block.columns;
  if (block.column_stride != 1) {
    const int64_t stride = block.column_stride;
    for (int64_t k = 0; k < depth; k += 2, from += 2 * stride, words += kTile) {
      for_vectors(block.rows, [&](int64_t j, auto n) FGVC_INLINE_LAMBDA {
        prefetch(from + j, depth * stride), prefetch(from + j, (depth + 1) * stride);
        const BitVec second = k + 1 < depth ? load_bits(from + stride + j, n) << 16 : BitVec{};
        store_bits(words + j, load_bits(from + j, n) | second);
      });
    }
    return;
  }
#if defined(__AVX512BF16__)
  for_vectors(block.rows, [&](int64_t row, auto rows) FGVC_INLINE_LAMBDA {
    for (int64_t k = 0; k < depth; k += 2 * kLanes) {
      const int count = int(std::min<int64_t>(depth - k, 2 * kLanes));
      Vec tile[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        const BFloat16* at = from + (row + i) * block.row_stride + k;
        prefetch(at, kLanes * block.row_stride);
        tile[i] = i < rows ? Vec(_mm512_maskz_loadu_epi16(__mmask32((1ull << count) - 1), at)) : Vec{};
      }
      transpose(tile);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (2 * i < count) store(words + (k / 2 + i) * kTile + row, tile[i]);
      }
    }
  });
#endif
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
  // A row-major matrix is read a panel at a time, a column-major one a few columns at a time.
  const int64_t chunk = matrix.column_stride == 1 ? matrix.columns : 32;
  for (int64_t column = 0; column < matrix.columns; column += chunk) {
    for (int64_t index = first; index < last; ++index) {
      const Matrix block = matrix.block(index * kTile, column, kTile, chunk);
      paired_ ? pack_pairs(block, panel(index) + column / 2 * kTile)
              : read_block(block.t(), panel(index) + column * kTile, kTile);
    }
  }
}

}  // namespace fgvc::FGVC_ISA
