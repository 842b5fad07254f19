// A convolution's weight, repacked for the products. Doing so at every call costs about as much as autocast's copy, and
// the result can never be stale.
#pragma once

#include "kernels/cpu/winograd.h"

namespace fgvc::FGVC_ISA {

// A weight stored as [outputs, taps, inputs], as one direction's products see it. Their columns are the outputs, or the
// inputs if `backward`, and their depth is the other.
struct Weight {
  const Tensor& tensor;
  Window window;
  bool backward;

  int64_t columns() const { return tensor.sizes[backward]; }
  int64_t depth() const { return tensor.sizes[!backward]; }
};

// Up to `capacity` columns of a weight as [planes, columns / kWidth, words, kWidth]. A plane is a tap, or one of
// Winograd's.
template <class T>
class Filters {
 public:
  const int64_t words;

  Filters(const Weight& weight, int64_t planes, int64_t capacity)
      : words(weight.depth() / kPerWord<T>),
        weight_(weight),
        plane_size_(capacity * words + kLanes),  // an odd number of lines, so that planes use different cache sets
        memory_(planes * plane_size_) {}

  // Chooses the columns [first, last) for the next two.
  void select(int64_t first, int64_t last) { first_ = first, last_ = last; }

  void pack_tap(int64_t plane, int64_t tap) {
    with_reader([&](auto at) {
      pack(plane, [=](int64_t output, int64_t input) { return std::array{at(output, tap, input)}; });
    });
  }

  void pack_winograd() {
    with_reader([&](auto at) {
      pack(0, [=, backward = weight_.backward](int64_t output, int64_t input) FGVC_INLINE_LAMBDA {
        return winograd::from_filter([&](int tap)
                                         FGVC_INLINE_LAMBDA { return at(output, backward ? 8 - tap : tap, input); });
      });
    });
  }

  // `column` is a multiple of kWidth.
  float* panel(int64_t plane, int64_t column) const {
    return memory_ + plane * plane_size_ + (column - first_) * words;
  }

 private:
  // Calls body(at), where at(output, tap, input) gives a vector of consecutive inputs.
  template <class Body>
  void with_reader(Body body) const {
    const int64_t taps = weight_.window.taps(), inputs = weight_.tensor.sizes[1];
    visit_floats(weight_.tensor, [&](const auto* data) {
      body([=](int64_t output, int64_t tap, int64_t input) FGVC_INLINE_LAMBDA {
        const auto* from = data + (output * taps + tap) * inputs + input;
        prefetch(from, 4 * kLanes);
        return load(from);
      });
    });
  }

  // read(output, input) gives a vector of consecutive inputs for each plane from `first_plane` on.
  template <class Read>
  void pack(int64_t first_plane, Read read) {
    const bool backward = weight_.backward;
    const int64_t columns = last_ - first_;
    constexpr int planes = std::tuple_size_v<decltype(read(0, 0))>, second = kPerWord<T> - 1;
    const auto pack_across = [&](int64_t first_word) {
      for (int64_t column = first_; column < last_; column += kWidth) {
        for (int64_t word = first_word; word < first_word + kPiece; ++word) {
          for (int64_t lane = 0; lane < kWidth; lane += kLanes) {
            const auto a = read(word * kPerWord<T>, column + lane),
                       b = read(word * kPerWord<T> + second, column + lane);
            float* to = panel(first_plane, column) + word * kWidth + lane;
#pragma GCC unroll 16
            for (int p = 0; p < planes; ++p) store(to + p * plane_size_, interleaved<T>(a[p], b[p]));
          }
        }
      }
    };
    const auto pack_transposed = [&](int64_t column) {
      for (int64_t word = 0; word < words; word += kLanes) {
        Vec squares[planes][kLanes];
        for (int i = 0; i < kLanes; ++i) {
          const auto a = read(column + i, word * kPerWord<T>),
                     b = read(column + i, word * kPerWord<T> + second * kLanes);
#pragma GCC unroll 16
          for (int p = 0; p < planes; ++p) squares[p][i] = joined<T>(a[p], b[p]);
        }
        for (int p = 0; p < planes; ++p) {
          transpose(squares[p]);
          float* to = panel(first_plane + p, column - column % kWidth) + word * kWidth + column % kWidth;
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) store(to + i * kWidth, squares[p][i]);
        }
      }
    };
    const int64_t count = backward ? words / kPiece : columns / kLanes;
    parallel_for(count, planes * columns * words / count, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) backward ? pack_across(i * kPiece) : pack_transposed(first_ + i * kLanes);
    });
  }

  const Weight& weight_;
  const int64_t plane_size_;
  const Scratch memory_;
  int64_t first_ = 0, last_ = 0;
};

}  // namespace fgvc::FGVC_ISA
