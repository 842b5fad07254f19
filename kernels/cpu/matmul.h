// Products a·bᵀ that let the caller finish each float32 tile while it is still in the first-level cache.
// They stand in for BLAS because they fuse the epilogue, halve symmetric products, take 16-bit inputs without rounding
// the result, and use AVX-512 on AMD processors, where torch's MKL does not.
#pragma once

#include <functional>

#include "kernels/cpu/strips.h"

namespace fgvc::FGVC_ISA {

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
};

// Called once per tile, from any thread, before the tile is written.
using Epilogue = std::function<void(const Tile&)>;

// product [M, N] = a [M, K] · b [N, K]ᵀ.
void matmul(const Matrix& a, const Matrix& b, const Matrix& product, const Epilogue& finish = {});

// product = a·aᵀ. Only the tiles on and above the diagonal are computed and finished.
void gram(const Matrix& a, const Matrix& product, const Epilogue& finish);

// The dtype in which to store a computed factor, so that its product with `other` runs at full speed.
inline DType factor_dtype(const Matrix& other) { return other.dtype == DType::bfloat16 ? other.dtype : DType::float32; }

}  // namespace fgvc::FGVC_ISA
