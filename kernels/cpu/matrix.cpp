#include "kernels/cpu/matrix.h"

namespace fgvc::FGVC_ISA {
namespace {

template <class Body>
void visit(const Matrix& matrix, Body body) {
  if (matrix.dtype == DType::uint8 || matrix.dtype == DType::int16) return visit_indices(matrix, body);
  visit_floats(matrix, body);
}

// Calls body(row, rows, column, columns) on the square tiles of a column-major matrix, following its memory.
template <class Body>
FGVC_INLINE void for_tiles(const Matrix& matrix, Body body) {
  for_vectors(matrix.columns, [&](int64_t column, auto columns) FGVC_INLINE_LAMBDA {
    for_overlapping_vectors(matrix.rows,
                            [&](int64_t row, auto rows) FGVC_INLINE_LAMBDA { body(row, rows, column, columns); });
  });
}

// Callers walk through memory block by block, in strides that the hardware's prefetcher cannot follow. So each load
// also asks for its counterpart in the next block.
template <class T>
void read(const T* from, const Matrix shape, float* to, int64_t stride) {
  if (shape.column_stride == 1) {
    const int64_t next_block = shape.rows * shape.row_stride;
    for (int64_t row = 0; row < shape.rows; ++row, from += shape.row_stride, to += stride) {
      for_vectors(shape.columns, [&](int64_t i, auto count) FGVC_INLINE_LAMBDA {
        prefetch(from + i, next_block);
        store(to + i, load(from + i, count));
      });
    }
    return;
  }
  for_tiles(shape, [&](int64_t row, auto rows, int64_t column, auto columns) FGVC_INLINE_LAMBDA {
    Vec tile[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      const T* at = from + (column + i) * shape.column_stride + row;
      prefetch(at, kLanes * shape.column_stride);
      tile[i] = i < columns ? load(at, rows) : Vec{};
    }
    transpose(tile);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i < rows) store(to + (row + i) * stride + column, tile[i]);
    }
  });
}

template <class T>
void write(const float* from, int64_t stride, T* to, const Matrix shape) {
  if (shape.column_stride == 1) {
    for (int64_t row = 0; row < shape.rows; ++row, from += stride, to += shape.row_stride) {
      for_overlapping_vectors(shape.columns,
                              [&](int64_t i, auto count) FGVC_INLINE_LAMBDA { store(to + i, load(from + i), count); });
    }
    return;
  }
  for_tiles(shape, [&](int64_t row, auto rows, int64_t column, auto columns) FGVC_INLINE_LAMBDA {
    Vec tile[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) tile[i] = i < rows ? load(from + (row + i) * stride + column) : Vec{};
    transpose(tile);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i < columns) store(to + (column + i) * shape.column_stride + row, tile[i], rows);
    }
  });
}

}  // namespace

void read_block(const Matrix& from, float* to, int64_t stride) {
  visit(from, [&](const auto* data) { read(data, from, to, stride); });
}

void write_block(const float* from, int64_t stride, const Matrix& to) {
  visit(to, [&](auto* data) { write(from, stride, data, to); });
}

}  // namespace fgvc::FGVC_ISA
