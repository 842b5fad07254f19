// Products a·bᵀ that hand each finished float32 tile to the caller while it is still in the first-level cache.
// They stand in for BLAS because they fuse the epilogue, halve symmetric products, take 16-bit inputs without rounding
// the result, and use AVX-512 on AMD processors, where torch's MKL does not.
#pragma once

#include <functional>

#include "kernels/cpu/matrix.h"

namespace fgvc::FGVC_ISA {

// The accumulators are kStripRows × kTileVectors registers.
constexpr int kTileVectors = kLanes == 16 ? 2 : 3;
constexpr int kStripRows = kLanes == 16 ? 8 : 4;
constexpr int kTile = kTileVectors * kLanes;

// A matrix repacked as panels of kTile rows, each stored depth-major.
class Panels {
 public:
  // `dtype` is the one that both factors have, or float32.
  Panels(int64_t max_rows, int64_t depth, DType dtype);

  // Packs the panels [first, last) of `matrix`; by default all.
  void pack(const Matrix& matrix, int64_t first = 0, int64_t last = INT64_MAX);

  // out[i·stride + j] = a[row + i] · b[column + j], for kStripRows rows and for `columns` ≤ kTile, rounded up to whole
  // vectors. `row` is a multiple of kStripRows and `column` of kTile.
  friend void multiply_strip(const Panels& a, int64_t row, const Panels& b, int64_t column, int64_t columns, float* out,
                             int64_t stride);

  int64_t panel_bytes() const { return steps_ * kTile * sizeof(float); }

 private:
  float* panel(int64_t index) const { return words_ + index * steps_ * kTile; }

  bool paired_;  // each word holds two consecutive bfloat16
  int64_t steps_;
  Scratch words_;
};

struct Tile {
  float* values;  // [kTile, kTile]
  int64_t row, column, rows, columns;

  // Replaces each vector by change(row, column, vector, count). Lanes past `count` are unspecified.
  template <class Change>
  FGVC_INLINE void update(Change change) const {
    const Tile tile = *this;
    for (int64_t i = 0; i < tile.rows; ++i) {
      for_vectors(tile.columns, [&](int64_t j, auto count) FGVC_INLINE_LAMBDA {
        float* at = tile.values + i * kTile + j;
        store(at, change(tile.row + i, tile.column + j, load(at), count));
      });
    }
  }

  // To its place in the whole product.
  void write(const Matrix& product) const { write_block(values, kTile, product.block(row, column, rows, columns)); }

  void write_both_halves(const Matrix& product) const {
    write(product);
    if (row != column) write(product.t());
  }
};

// Called once per tile, from any thread.
using TileSink = std::function<void(const Tile&)>;

// a [M, K] and b [N, K].
void matmul(const Matrix& a, const Matrix& b, const TileSink& sink);

// The tiles of a·aᵀ on and above the diagonal.
void gram(const Matrix& a, const TileSink& sink);

inline void matmul(const Matrix& a, const Matrix& b, const Matrix& product) {
  matmul(a, b, [&](const Tile& tile) { tile.write(product); });
}

// The dtype in which to store a computed factor, so that its product with `other` runs at full speed.
inline DType factor_dtype(const Matrix& other) { return other.dtype == DType::bfloat16 ? other.dtype : DType::float32; }

}  // namespace fgvc::FGVC_ISA
