// A convolution's weight, repacked for the products. Doing so at every call costs about as much as autocast's copy, and
// the result can never be stale.
#pragma once

#include "kernels/cpu/winograd.h"

namespace fgvc::FGVC_ISA {

// [planes, columns / kWidth, words, kWidth], from a weight stored as [outputs, taps, inputs]. A plane is a tap, or one
// of Winograd's. The columns are the outputs, or the inputs if `backward`, and the words run along the others.
template <class T>
class Filters {
 public:
  const int64_t columns, words;

  Filters(const Tensor& weight, const Window& window, bool backward)
      : columns(weight.sizes[backward]),
        words(weight.sizes[!backward] / kPerWord<T>),
        plane_size_(columns * words + kLanes),  // an odd number of lines, so that planes use different cache sets
        memory_((window.suits_winograd() ? winograd::kPlanes : window.taps()) * plane_size_) {
    const int64_t taps = window.taps(), inputs = weight.sizes[1];
    visit_floats(weight, [&](const auto* data) {
      const auto at = [=](int64_t output, int64_t tap, int64_t input) FGVC_INLINE_LAMBDA {
        const auto* from = data + (output * taps + tap) * inputs + input;
        prefetch(from, 4 * kLanes);
        return load(from);
      };
      if (window.suits_winograd()) {
        return pack(0, backward, [=](int64_t output, int64_t input) FGVC_INLINE_LAMBDA {
          return winograd::from_filter([&](int tap)
                                           FGVC_INLINE_LAMBDA { return at(output, backward ? 8 - tap : tap, input); });
        });
      }
      for (int64_t tap = 0; tap < taps; ++tap) {
        pack(tap, backward, [=](int64_t output, int64_t input) { return std::array{at(output, tap, input)}; });
      }
    });
  }

  // `column` is a multiple of kWidth.
  float* panel(int64_t plane, int64_t column) const { return memory_ + plane * plane_size_ + column * words; }

 private:
  // read(output, input) gives a vector of consecutive inputs for each plane from `first_plane` on.
  template <class Read>
  void pack(int64_t first_plane, bool backward, Read read) {
    constexpr int planes = std::tuple_size_v<decltype(read(0, 0))>, second = kPerWord<T> - 1;
    const auto pack_across = [&](int64_t first_word) {
      for (int64_t column = 0; column < columns; column += kWidth) {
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
      for (int64_t i = begin; i < end; ++i) backward ? pack_across(i * kPiece) : pack_transposed(i * kLanes);
    });
  }

  int64_t plane_size_;
  Scratch memory_;
};

}  // namespace fgvc::FGVC_ISA
