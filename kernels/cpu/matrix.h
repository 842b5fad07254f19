// Strided 2-D views, and the copies between them and float rows that let one kernel serve every dtype and layout.
#pragma once

#include "kernels/cpu/load_store.h"
#include "kernels/cpu/parallel.h"

namespace fgvc::FGVC_ISA {

constexpr int64_t element_size(DType dtype) {
  switch (dtype) {
    case DType::uint8:
    case DType::int8: return 1;
    case DType::float32:
    case DType::int32: return 4;
    case DType::int64: return 8;
    default: return 2;
  }
}

// One of the two strides is 1.
struct Matrix {
  void* data;
  DType dtype;
  int64_t rows, columns, row_stride, column_stride;

  Matrix t() const { return {data, dtype, columns, rows, column_stride, row_stride}; }

  Matrix shifted(int64_t elements) const {
    return {static_cast<char*>(data) + elements * element_size(dtype), dtype, rows, columns, row_stride, column_stride};
  }

  // Clipped to this matrix.
  Matrix block(int64_t row, int64_t column, int64_t height, int64_t width) const {
    Matrix part = shifted(row * row_stride + column * column_stride);
    part.rows = std::min(height, rows - row);
    part.columns = std::min(width, columns - column);
    return part;
  }
};

inline Matrix row_major(void* data, int64_t rows, int64_t columns, DType dtype = DType::float32) {
  return {data, dtype, rows, columns, columns, 1};
}

// Matrix number `index` of a contiguous tensor.
inline Matrix row_major(const Tensor& tensor, int64_t rows, int64_t columns, int64_t index = 0) {
  return row_major(tensor.data, rows, columns, tensor.dtype).shifted(index * rows * columns);
}

// [T, d] of one head of a [B, heads, T, d] tensor; `head` counts through the batch.
inline Matrix tokens_of(const Tensor& tensor, int64_t head) {
  const Matrix first{tensor.data, tensor.dtype, tensor.sizes[2], tensor.sizes[3], tensor.strides[2], 1};
  return first.shifted(head / tensor.sizes[1] * tensor.strides[0] + head % tensor.sizes[1] * tensor.strides[1]);
}

// Row r goes to to + r·stride, followed by zeros up to a whole number of vectors.
void read_block(const Matrix& from, float* to, int64_t stride);

// Row r comes from from + r·stride, which must be readable up to a whole number of vectors.
void write_block(const float* from, int64_t stride, const Matrix& to);

// A contiguous tensor's elements, padded as by read_block.
inline Scratch read_all(const Tensor& tensor) {
  Scratch values(round_up(tensor.numel(), kLanes));
  read_block(row_major(tensor, 1, tensor.numel()), values, 0);
  return values;
}

}  // namespace fgvc::FGVC_ISA
