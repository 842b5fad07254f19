#include "kernels/cpu/matmul.h"

namespace fgvc::FGVC_ISA {
namespace {

#if defined(__AVX512BF16__)
constexpr bool kHasPairedProduct = true;
#else
constexpr bool kHasPairedProduct = false;
#endif

// Panels are multiplied in blocks that stay in the second-level cache.
constexpr int64_t kBlockBytes = 256 * 1024;

template <bool paired>
FGVC_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(__AVX512BF16__)
  if constexpr (paired) return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#endif
  return fma(a, b, sum);
}

template <bool paired, int vectors = kTileVectors>
void strip(const float* a, const float* b, int64_t steps, int64_t columns, float* out, int64_t stride) {
  if constexpr (vectors > 1) {
    if (columns <= (vectors - 1) * kLanes) return strip<paired, vectors - 1>(a, b, steps, columns, out, stride);
  }
  Vec sums[kStripRows][vectors] = {};
#pragma GCC unroll 2
  for (int64_t step = 0; step < steps; ++step, a += kTile, b += kTile) {
#pragma GCC unroll 8
    for (int i = 0; i < kStripRows; ++i) {
#pragma GCC unroll 3
      for (int j = 0; j < vectors; ++j)
        sums[i][j] = multiply_add<paired>(splat(a[i]), load(b + j * kLanes), sums[i][j]);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kStripRows; ++i) {
#pragma GCC unroll 3
    for (int j = 0; j < vectors; ++j) store(out + i * stride + j * kLanes, sums[i][j]);
  }
}

// `a_row` and `b_row` locate the tile in the panels, `tile` in the whole product.
void multiply_tile(const Panels& a, int64_t a_row, const Panels& b, int64_t b_row, Tile tile, const TileSink& sink) {
  alignas(64) float values[kTile * kTile + kLanes];
  for (int64_t i = 0; i < tile.rows; i += kStripRows) {
    multiply_strip(a, a_row + i, b, b_row, tile.columns, values + i * kTile, kTile);
  }
  tile.values = values;
  sink(tile);
}

Tile tile_at(const Matrix& a, int64_t row, const Matrix& b, int64_t column) {
  return {nullptr, row, column, std::min<int64_t>(kTile, a.rows - row), std::min<int64_t>(kTile, b.rows - column)};
}

Panels pack_whole(const Matrix& matrix, DType dtype) {
  Panels panels(matrix.rows, matrix.columns, dtype);
  parallel_for(ceil_div(matrix.rows, kTile), kTile * matrix.columns,
               [&](int64_t begin, int64_t end) { panels.pack(matrix, begin, end); });
  return panels;
}

int64_t tile_cost(int64_t depth) { return kTile * kTile * (1 + depth / 16); }

}  // namespace

Panels::Panels(int64_t max_rows, int64_t depth, DType dtype)
    : paired_(kHasPairedProduct && dtype == DType::bfloat16),
      steps_(paired_ ? ceil_div(depth, 2) : depth),
      words_(round_up(max_rows, kTile) * steps_) {}

void Panels::pack(const Matrix& matrix, int64_t first, int64_t last) {
  last = std::min(last, ceil_div(matrix.rows, kTile));
  Matrix source = matrix;
  // Pairs that are adjacent in memory move as whole words.
  const bool whole_words = paired_ && matrix.column_stride == 1 && (matrix.columns | matrix.row_stride) % 2 == 0 &&
                           uintptr_t(matrix.data) % 4 == 0;
  if (whole_words) source = {matrix.data, DType::float32, matrix.rows, steps_, matrix.row_stride / 2, 1};
  const bool interleave = paired_ && !whole_words;

  // A row-major source is read a panel at a time, a column-major one a few columns at a time.
  constexpr int64_t kFewColumns = 32;
  const int64_t chunk = source.column_stride == 1 && !interleave ? source.columns : kFewColumns;
  for (int64_t column = 0; column < source.columns; column += chunk) {
    for (int64_t index = first; index < last; ++index) {
      const Matrix part = source.block(index * kTile, column, kTile, chunk).t();
      if (!interleave) {
        read_block(part, panel(index) + column * kTile, kTile);
        continue;
      }
      alignas(64) float values[kFewColumns][kTile];
      read_block(part, values[0], kTile);
      float* words = panel(index) + column / 2 * kTile;
      for (int64_t k = 0; k < part.rows; k += 2, words += kTile) {
        for (int64_t j = 0; j < part.columns; j += kLanes) {
          const BitVec second = k + 1 < part.rows ? load_bits(values[k + 1] + j) : BitVec{};
          store_bits(words + j, load_bits(values[k] + j) >> 16 | second);
        }
      }
    }
  }
}

void multiply_strip(const Panels& a, int64_t row, const Panels& b, int64_t column, int64_t columns, float* out,
                    int64_t stride) {
  (a.paired_ ? strip<kHasPairedProduct> : strip<false>)(a.panel(row / kTile) + row % kTile, b.panel(column / kTile),
                                                        a.steps_, columns, out, stride);
}

void matmul(const Matrix& a, const Matrix& b, const TileSink& sink) {
  // The smaller factor is packed once and shared. Each thread streams its part of the larger through its own cache.
  const bool streams_a = a.rows > b.rows;
  const Matrix &shared = streams_a ? b : a, &streamed = streams_a ? a : b;
  const DType dtype = a.dtype == b.dtype ? a.dtype : DType::float32;
  const Panels whole = pack_whole(shared, dtype);
  const int64_t block_rows = kTile * std::clamp<int64_t>(kBlockBytes / whole.panel_bytes(), 1, 16);

  const int64_t cost = ceil_div(shared.rows, kTile) * tile_cost(a.columns);
  parallel_for(ceil_div(streamed.rows, kTile), cost, [&](int64_t begin, int64_t end) {
    Panels part(std::min(block_rows, (end - begin) * kTile), a.columns, dtype);
    for (int64_t start = begin * kTile; start < end * kTile; start += block_rows) {
      const Matrix block = streamed.block(start, 0, std::min(block_rows, end * kTile - start), a.columns);
      part.pack(block);
      for (int64_t i = 0; i < shared.rows; i += kTile) {
        for (int64_t j = 0; j < block.rows; j += kTile) {
          if (streams_a) {
            multiply_tile(part, j, whole, i, tile_at(a, start + j, b, i), sink);
          } else {
            multiply_tile(whole, i, part, j, tile_at(a, i, b, start + j), sink);
          }
        }
      }
    }
  });
}

void gram(const Matrix& a, const TileSink& sink) {
  const Panels panels = pack_whole(a, a.dtype);
  const int64_t count = ceil_div(a.rows, kTile);
  const int64_t block = std::clamp<int64_t>(kBlockBytes / panels.panel_bytes(), 1, 16);
  parallel_for(count * (count + 1) / 2, tile_cost(a.columns), [&](int64_t begin, int64_t end) {
    int64_t number = 0;  // every thread walks the triangle in the same order, and takes its own tiles
    for (int64_t start = 0; start < count && number < end; start += block) {
      const int64_t stop = std::min(start + block, count);
      for (int64_t i = 0; i < stop; ++i) {
        for (int64_t j = std::max(i, start); j < stop; ++j, ++number) {
          if (number < begin || number >= end) continue;
          multiply_tile(panels, i * kTile, panels, j * kTile, tile_at(a, i * kTile, a, j * kTile), sink);
        }
      }
    }
  });
}

}  // namespace fgvc::FGVC_ISA
