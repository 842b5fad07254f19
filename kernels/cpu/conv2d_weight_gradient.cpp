// The gradient of a convolution's weight: for each plane, a sum over places of outer products of two pixels.
#include <bit>

#include "kernels/cpu/winograd.h"

namespace fgvc::FGVC_ISA {
namespace {

constexpr int64_t kWords = 64;                                    // of places, packed at a time
constexpr int64_t kSegmentPlaces = 3072, kSpareFloats = 1 << 20;  // the least work, and the most memory, for segments

struct Channels {
  int64_t first, count;
};

// Some channels of one factor at a run of places, as [planes, channels / kWidth, words, kWidth]. Words run along
// places.
class Factor {
 public:
  Factor(int64_t planes, int64_t channels)
      : plane_size_(channels / kWidth * kPanelSize + kLanes), memory_(planes * plane_size_) {}

  float* at(int64_t plane, int64_t channel) const {
    return memory_ + plane * plane_size_ + channel / kWidth * kPanelSize + channel % kWidth;
  }

  int64_t plane_size() const { return plane_size_; }

  // Fills one word of the planes from `first_plane` on, with what `first` and `second` give for a channel.
  template <class T, class Read>
  FGVC_INLINE void pack(int64_t first_plane, int64_t word, Channels channels, Read first, Read second) const {
    float* to = at(first_plane, 0) + word * kWidth;
    const int64_t plane_size = plane_size_;
    for (int64_t c = channels.first; c < channels.first + channels.count; c += kWidth, to += kPanelSize) {
#pragma GCC unroll 2
      for (int lane = 0; lane < kWidth; lane += kLanes) {
        const auto a = first(c + lane), b = second(c + lane);
#pragma GCC unroll 16
        for (size_t p = 0; p < a.size(); ++p) store(to + p * plane_size + lane, interleaved<T>(a[p], b[p]));
      }
    }
  }

 private:
  static constexpr int64_t kPanelSize = kWords * kWidth + kLanes;  // uneven, so that panels use different cache sets
  int64_t plane_size_;
  Scratch memory_;
};

// Each method says what its places and planes are. `pack` takes the one or two places of a word.
template <class T>
struct ByTaps {
  const Maps<T>&grad, &x;
  Window window;

  Grid places() const { return grad; }
  int64_t planes() const { return window.taps(); }
  int64_t grad_planes() const { return 1; }

  const T* seen(const Place& at, int64_t down, int64_t across) const {
    return x.padded(at.image, at.y * window.stride + down, at.x * window.stride + across);
  }

  void pack(const Place& a, const Place& b, int64_t word, const Factor& grads, Channels outputs, const Factor& xs,
            Channels inputs) const {
    const auto read = [](const T* pixel) { return [=](int64_t c) { return std::array{load(pixel + c)}; }; };
    grads.pack<T>(0, word, outputs, read(grad.padded(a.image, a.y, a.x)), read(grad.padded(b.image, b.y, b.x)));
    window.for_taps([&](int64_t tap, int64_t down, int64_t across) {
      xs.pack<T>(tap, word, inputs, read(seen(a, down, across)), read(seen(b, down, across)));
    });
  }

  void announce(Upcoming& upcoming, const Place& at, Channels outputs, Channels inputs) const {
    upcoming.add(grad.padded(at.image, at.y, at.x) + outputs.first, outputs.count);
    window.for_taps([&](int64_t, int64_t down, int64_t across) {
      upcoming.add(seen(at, down, across) + inputs.first, inputs.count);
    });
  }

  void write(const float* sums, int64_t plane_size, float* to) const {
    for (int64_t tap = 0; tap < planes(); ++tap) store(to + tap * x.channels, load(sums + tap * plane_size));
  }
};

template <class T>
struct ByTiles {
  const Maps<T>&grad, &x;

  Grid places() const { return winograd::tiles_of(grad); }
  int64_t planes() const { return winograd::kPlanes; }
  int64_t grad_planes() const { return winograd::kPlanes; }

  void pack(const Place& a, const Place& b, int64_t word, const Factor& grads, Channels outputs, const Factor& xs,
            Channels inputs) const {
    const auto tile = [&](const Place& at) {
      return [pixels = winograd::pixels_of<2>(grad, at)](int64_t c) {
        return winograd::from_tile([&](int i) { return load(pixels[i] + c); });
      };
    };
    const auto patch = [&](const Place& at) {
      return [pixels = winograd::pixels_of<4>(x, at)](int64_t c) {
        return winograd::from_patch([&](int i) { return load(pixels[i] + c); });
      };
    };
    grads.pack<T>(0, word, outputs, tile(a), tile(b));
    xs.pack<T>(0, word, inputs, patch(a), patch(b));
  }

  void announce(Upcoming& upcoming, const Place& at, Channels outputs, Channels inputs) const {
    for (int i = 0; i < 4; ++i) {
      upcoming.add(grad.padded(at.image, 2 * at.y + i / 2, 2 * at.x + i % 2) + outputs.first, outputs.count);
    }
    for (int i = 0; i < 4; ++i) {  // the part of the patch that earlier tiles have not read
      upcoming.add(x.padded(at.image, 2 * at.y + 1 + i / 2, 2 * at.x + 1 + i % 2) + inputs.first, inputs.count);
    }
  }

  void write(const float* sums, int64_t plane_size, float* to) const {
    const auto taps = winograd::to_filter([&](int p) { return load(sums + p * plane_size); });
#pragma GCC unroll 9
    for (int tap = 0; tap < 9; ++tap) store(to + tap * x.channels, taps[tap]);
  }
};

// A thread's sums for a block of output and input channels, [planes, outputs / kRows, inputs / kWidth, kRows, kWidth].
template <class T, class Method>
class Block {
 public:
  Block(const Method& method, int64_t outputs, int64_t inputs)
      : method_(method),
        plane_size_(round_up(outputs, kRows) * inputs + kLanes),
        grads_(method.grad_planes(), outputs),
        xs_(method.planes(), inputs),
        sums_(method.planes() * plane_size_) {}

  // Sums over the places [begin, end), where `begin` and any `end` inside the grid are whole pieces.
  [[gnu::flatten]] void sum(int64_t begin, int64_t end, Channels outputs, Channels inputs) {
    const Parts runs = parts_of_at_most(kWords / kPiece, ceil_div(end - begin, kPiece * kPerWord<T>));
    Place place = method_.places()[begin];
    for (int64_t run = 0; run < runs.parts; ++run) {
      const int64_t words = (runs.end(run) - runs.begin(run)) * kPiece;
      for (int64_t word = 0; word < words; ++word, ++place) {
        const Place first = place;
        method_.pack(first, kPerWord<T> == 2 ? ++place : place, word, grads_, outputs, xs_, inputs);
      }
      Place later = place;
      const int64_t planes = method_.planes(), share = ceil_div(words * kPerWord<T>, planes);
      for (int64_t plane = 0; plane < planes; ++plane) {
        upcoming_.clear();
        for (int64_t i = 0; i < share; ++i, ++later) method_.announce(upcoming_, later, outputs, inputs);
        if (plane + 1 < planes) {
          upcoming_.add(xs_.at(plane + 1, 0), xs_.plane_size());
          if (method_.grad_planes() > 1) upcoming_.add(grads_.at(plane + 1, 0), grads_.plane_size());
        }
        multiply(plane, words, outputs.count, inputs.count, run == 0);
      }
    }
  }

  // `gradient` is [outputs, taps, inputs], whole.
  [[gnu::flatten]] void write(float* gradient, int64_t taps, Channels outputs, Channels inputs) const {
    for (int64_t row = 0; row < outputs.count; ++row) {
      const float* from = sums_ + (row - row % kRows) * inputs.count + row % kRows * kWidth;
      float* to = gradient + (outputs.first + row) * taps * method_.x.channels + inputs.first;
      for (int64_t c = 0; c < inputs.count; c += kLanes) {
        method_.write(from + (c - c % kWidth) * kRows + c % kWidth, plane_size_, to + c);
      }
    }
  }

 private:
  void multiply(int64_t plane, int64_t words, int64_t outputs, int64_t inputs, bool starts) {
    alignas(64) static constexpr float kNothing[kRows * kWidth] = {};
    upcoming_.spread_over(ceil_div(outputs, kRows) * inputs / kWidth * words);
    float* to = sums_ + plane * plane_size_;
    for (int64_t row = 0; row < outputs; row += kRows) {
      Rows rows;
      for (int i = 0; i < kRows; ++i)
        rows[i] = grads_.at(plane % method_.grad_planes(), std::min(row + i, outputs - 1));
      for (int64_t column = 0; column < inputs; column += kWidth, to += kRows * kWidth) {
        Sums sums;
        const float* from = starts ? kNothing : to;
        for_sums([&](int i, int half) {
          sums[i][half] = load(from + i * kWidth + half * kLanes);
          prefetch(to, (kRows + i) * kWidth + half * kLanes);
        });
        accumulate<T, kWidth>(sums, rows, xs_.at(plane, column), words, upcoming_);
        for_sums([&](int i, int half) { store(to + i * kWidth + half * kLanes, sums[i][half]); });
      }
    }
  }

  const Method& method_;
  const int64_t plane_size_;
  const Factor grads_, xs_;
  const Scratch sums_;
  Upcoming upcoming_;
};

template <class T, class Method>
void sum_outer_products(const Method& method, int64_t taps, float* gradient) {
  const int64_t output_panels = method.grad.channels / kWidth, input_panels = method.x.channels / kWidth;
  const int64_t size = method.grad.channels * taps * method.x.channels;
  // Threads share a small gradient by summing over segments of the places. These depend on the shapes alone, so the
  // result does not depend on the thread count.
  constexpr int64_t kPlaces = kPiece * kPerWord<T>;
  const int64_t pieces = ceil_div(method.places().size(), kPlaces);
  const int64_t wanted = std::min(pieces * kPlaces / kSegmentPlaces, kSpareFloats / size);
  const Parts segments{pieces, int64_t(std::bit_floor(uint64_t(std::max<int64_t>(wanted, 1))))};

  // Each factor is packed again for every block of the other, so blocks are large until the threads need more.
  const int64_t side = (method.planes() == 1 ? 512 : 256) / kWidth;
  Parts outputs = parts_of_at_most(side, output_panels), inputs = parts_of_at_most(side, input_panels);
  const auto items = [&] { return segments.parts * outputs.parts * inputs.parts; };
  while (8 * items() < 7 * round_up(items(), thread_limit) && outputs.longest() * inputs.longest() > 1) {
    Parts& longer = outputs.longest() > inputs.longest() ? outputs : inputs;
    longer.parts = std::min(2 * longer.parts, longer.count);
  }

  const Scratch others((segments.parts - 1) * size);
  parallel_for(items(), size / 16 * pieces / items(), [&](int64_t begin, int64_t end) {
    Block<T, Method> block(method, outputs.longest() * kWidth, inputs.longest() * kWidth);
    const auto channels = [](const Parts& parts, int64_t part) {
      return Channels{parts.begin(part) * kWidth, (parts.end(part) - parts.begin(part)) * kWidth};
    };
    for (int64_t item = begin; item < end; ++item) {
      const int64_t segment = item / inputs.parts / outputs.parts;
      const Channels rows = channels(outputs, item / inputs.parts % outputs.parts),
                     columns = channels(inputs, item % inputs.parts);
      block.sum(segments.begin(segment) * kPlaces, segments.end(segment) * kPlaces, rows, columns);
      block.write(segment ? others + (segment - 1) * size : gradient, taps, rows, columns);
    }
  });
  parallel_for(size / kLanes, kLanes * (segments.parts - 1), [&](int64_t begin, int64_t end) {
    for (int64_t segment = 1; segment < segments.parts; ++segment) {
      for (int64_t i = begin * kLanes; i < end * kLanes; ++i) gradient[i] += others[(segment - 1) * size + i];
    }
  });
}

}  // namespace

void conv2d_weight_gradient(In grad, In x, In weight, int64_t stride, int64_t padding, int64_t dilation,
                            Out grad_weight) {
  const Window window{weight.sizes[2], weight.sizes[3], stride, padding, dilation};
  visit_elements(x, [&]<class T>(T) {
    const Maps<T> grads(grad), xs(x);
    float* gradient = grad_weight.as<float>();
    if (window.suits_winograd()) return sum_outer_products<T>(ByTiles<T>{grads, xs}, window.taps(), gradient);
    sum_outer_products<T>(ByTaps<T>{grads, xs, window}, window.taps(), gradient);
  });
}

}  // namespace fgvc::FGVC_ISA
