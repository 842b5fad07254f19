// The view through which kernels see their arguments. It owns nothing and knows no framework.
#pragma once

#include <cstdint>

namespace fgvc {

using std::int64_t;

enum class DType { float32, bfloat16, float16, uint8, int8, int16, int32, int64 };

struct Tensor {
  static constexpr int kMaxRank = 5;

  void* data = nullptr;  // null for an absent or empty tensor
  DType dtype = DType::float32;
  int rank = 0;
  int64_t sizes[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};  // in elements

  explicit operator bool() const { return data != nullptr; }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  int64_t numel() const {
    int64_t count = 1;
    for (int axis = 0; axis < rank; ++axis) count *= sizes[axis];
    return count;
  }
};

}  // namespace fgvc
