// What the convolution kernels share: windows over channels-last maps, and the products' inner loop. In the products,
// channel counts are multiples of 32, and `T` is float or, where the processor multiplies pairs, BFloat16.
#pragma once

#include <array>
#include <vector>

#include "kernels/cpu/strips.h"

namespace fgvc::FGVC_ISA {

// The accumulators are kRows × 2 registers, and the depth is taken kPiece words at a time.
constexpr int kRows = kLanes == 16 ? 8 : 6, kWidth = 2 * kLanes, kPiece = 8;
using Sums = Vec[kRows][2];
using Rows = std::array<const float*, kRows>;

template <class T>
constexpr int kPerWord = sizeof(float) / sizeof(T);

// Calls body(T{}) with the element type of `maps`.
template <class Body>
void visit_elements(const Tensor& maps, Body body) {
  if (maps.dtype == DType::float32) return body(float{});
  if constexpr (is_paired(DType::bfloat16, DType::bfloat16)) {
    if (maps.dtype == DType::bfloat16) return body(BFloat16{});
  }
  throw std::invalid_argument("this instruction set has no convolution for the dtype");
}

// Words that hold the lanes of `first` and then those of `second`. Float words hold `first` alone.
template <class T>
FGVC_INLINE Vec joined(Vec first, [[maybe_unused]] Vec second) {
#if defined(__AVX512BF16__)
  if constexpr (kPerWord<T> == 2) return Vec(_mm512_cvtne2ps_pbh(second, first));
#endif
  return first;
}

// Words that each hold one lane of `first` and the same lane of `second`. Float words hold `first` alone.
template <class T>
FGVC_INLINE Vec interleaved(Vec first, [[maybe_unused]] Vec second) {
#if defined(__AVX512BF16__)
  if constexpr (kPerWord<T> == 2) {
    const IntVec order = lane_indices() * 0x10001 + (kLanes << 16);
    return Vec(_mm512_permutexvar_epi16(__m512i(order), __m512i(joined<T>(first, second))));
  }
#endif
  return first;
}

template <class T>
FGVC_INLINE void store_two(T* to, Vec first, Vec second) {
  store(reinterpret_cast<float*>(to), joined<T>(first, second));
  if constexpr (kPerWord<T> == 1) store(to + kLanes, second);
}

// A place in a batch of grids. It steps in the order of their memory.
struct Place {
  int64_t image, y, x, height, width;

  Place& operator++() {
    if (++x < width) return *this;
    x = 0;
    if (++y == height) y = 0, ++image;
    return *this;
  }
};

struct Grid {
  int64_t batch, height, width;

  int64_t size() const { return batch * height * width; }
  Place operator[](int64_t index) const {
    return {index / width / height, index / width % height, index % width, height, width};
  }
};

template <class T>
struct Maps : Grid {
  int64_t channels;
  T* data;
  Scratch zeros;

  explicit Maps(const Tensor& maps)
      : Grid{maps.sizes[0], maps.sizes[2], maps.sizes[3]},
        channels(maps.sizes[1]),
        data(maps.as<T>()),
        zeros(channels, 0) {}

  // A pixel's channels, or null outside the maps.
  T* find(int64_t image, int64_t y, int64_t x) const {
    const bool inside = image < batch && uint64_t(y) < uint64_t(height) && uint64_t(x) < uint64_t(width);
    return inside ? data + ((image * height + y) * width + x) * channels : nullptr;
  }

  // A pixel's channels, which are zeros outside the maps.
  const T* padded(int64_t image, int64_t y, int64_t x) const {
    const T* pixel = find(image, y, x);
    return pixel ? pixel : reinterpret_cast<const T*>(zeros.get());
  }
};

// The filter's size and how it moves.
struct Window {
  int64_t height, width, stride, padding, dilation;

  int64_t taps() const { return height * width; }

  // Calls body(tap, down, across) with each tap's offset from the pixel that the stride alone would give.
  template <class Body>
  FGVC_INLINE void for_taps(Body body) const {
    for (int64_t y = 0; y < height; ++y) {
      for (int64_t x = 0; x < width; ++x) body(y * width + x, y * dilation - padding, x * dilation - padding);
    }
  }

  bool suits_winograd() const { return height == 3 && width == 3 && stride == 1 && padding == 1 && dilation == 1; }
};

// Memory that the next products will need. Its lines are requested evenly while the present ones are computed.
class Upcoming {
 public:
  void clear() { runs_.clear(), next_ = 0, at_ = stop_ = 0, lines_ = 0; }

  template <class T>
  void add(const T* start, int64_t count) {
    const uintptr_t first = uintptr_t(start), last = first + count * sizeof(T);
    if (!start) return;
    lines_ += ceil_div(last - first, kLine);
    if (!runs_.empty() && runs_.back().second == first) return void(runs_.back().second = last);
    runs_.emplace_back(first, last);
  }

  void spread_over(int64_t words) { pace_ = ceil_div(lines_ * kPiece, std::max<int64_t>(words, 1)); }

  FGVC_INLINE void request() {
    for (int64_t left = pace_; left > 0; --left, at_ += kLine) {
      if (at_ >= stop_) {
        if (next_ == runs_.size()) return;
        at_ = runs_[next_].first, stop_ = runs_[next_].second, ++next_;
      }
      prefetch(reinterpret_cast<const char*>(at_), 0);
    }
  }

 private:
  static constexpr int64_t kLine = 64;
  std::vector<std::pair<uintptr_t, uintptr_t>> runs_;
  size_t next_ = 0;
  uintptr_t at_ = 0, stop_ = 0;
  int64_t lines_ = 0, pace_ = 0;
};

// sums[i] += Σₖ rows[i][k·step] · panel[k], for a panel [words, kWidth]. `words` is a multiple of kPiece.
template <class T, int step>
FGVC_INLINE void accumulate(Sums& sums, const Rows& rows, const float* panel, int64_t words, Upcoming& upcoming) {
  for (int64_t start = 0; start < words; start += kPiece) {
    upcoming.request();
#pragma GCC unroll 8
    for (int k = 0; k < kPiece; ++k) {
      multiply_word<kPerWord<T> == 2>(sums, rows, (start + k) * step, panel + (start + k) * kWidth);
    }
  }
}

// Calls body(row, half) for every accumulator, unrolled so that they stay in registers.
template <class Body>
FGVC_INLINE void for_sums(Body body) {
#pragma GCC unroll 16
  for (int i = 0; i < kRows; ++i) body(i, 0), body(i, 1);
}

// The bounds of `count` things divided evenly into parts.
struct Parts {
  int64_t count, parts;

  int64_t begin(int64_t part) const { return count * part / parts; }
  int64_t end(int64_t part) const { return begin(part + 1); }
  int64_t longest() const { return ceil_div(count, parts); }
};

inline Parts parts_of_at_most(int64_t length, int64_t count) {
  return {count, ceil_div(count, std::max<int64_t>(length, 1))};
}

}  // namespace fgvc::FGVC_ISA
