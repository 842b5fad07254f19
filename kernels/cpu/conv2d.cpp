// A convolution, and the gradient of its input, which is a convolution too.
#include <cmath>
#include <string>

#include "kernels/cpu/filters.h"

namespace fgvc::FGVC_ISA {
namespace {

constexpr int64_t kBlockBytes = 256 * 1024;  // of panels, which stay in the second-level cache while the pixels pass
constexpr int64_t kChunkTiles = 104, kBlockColumns = 64;  // of Winograd's products, which stay there too

// Writes max(floor, sum·scale + shift + residual), which keeps NaN.
template <class T>
struct Output {
  Maps<T> maps;
  Scratch scale, shift;
  const T* residual;
  float floor;

  explicit Output(Out out, In bias = {}, In given_residual = {}, bool relu = false)
      : maps(out),
        scale(maps.channels, 1),
        shift(bias ? read_all(bias) : Scratch(maps.channels, 0)),
        residual(given_residual.as<T>()),
        floor(relu ? 0 : -kInfinity) {}

  // Takes in a BatchNorm with fixed statistics. In Python, these few operations would cost 2% of a ResNet's inference.
  void normalise(In gamma, In beta, In mean, In variance, float eps) {
    for (const Tensor* each : {&gamma, &beta, &mean, &variance}) {
      if (each->numel() == maps.channels) continue;
      throw std::invalid_argument("a norm after " + std::to_string(maps.channels) + " channels has " +
                                  std::to_string(each->numel()));
    }
    const Scratch gammas = read_all(gamma), betas = read_all(beta), means = read_all(mean),
                  variances = read_all(variance);
    for (int64_t c = 0; c < maps.channels; ++c) {
      scale[c] = gammas[c] * (1 / std::sqrt(variances[c] + eps));
      shift[c] = betas[c] - scale[c] * means[c] + scale[c] * shift[c];
    }
  }

  // A function that writes the kWidth channels from `column` on to a pixel, unless that is null.
  FGVC_INLINE auto writer(int64_t column) const {
    const Vec scales[] = {load(scale + column), load(scale + column + kLanes)};
    const Vec shifts[] = {load(shift + column), load(shift + column + kLanes)};
    return [=, lowest = splat(floor), added = residual, start = maps.data](T* pixel, Vec a, Vec b) FGVC_INLINE_LAMBDA {
      if (!pixel) return;
      a = fma(a, scales[0], shifts[0]), b = fma(b, scales[1], shifts[1]);
      if (added) a += load(added + (pixel - start) + column), b += load(added + (pixel - start) + column + kLanes);
      store_two(pixel + column, max(lowest, a), max(lowest, b));
    };
  }

  void announce(Upcoming& upcoming, const T* pixel, int64_t begin, int64_t end) const {
    if (!pixel) return;
    upcoming.add(pixel + begin, end - begin);
    if (residual) upcoming.add(residual + (pixel - maps.data) + begin, end - begin);
  }
};

// The pixels (top + y·step, left + x·step), for each place (y, x) of a grid.
struct Lattice {
  int64_t top, left, step;
};

struct Tap {
  int64_t number;
  Lattice source;
};

// target = Σ over the taps of source · weight[tap], at every place of the target's lattice.
template <class T>
void correlate(const Maps<T>& source, const std::vector<Tap>& taps, const Weight& weight, const Output<T>& out,
               const Lattice target) {
  const Grid grid{source.batch, ceil_div(out.maps.height - target.top, target.step),
                  ceil_div(out.maps.width - target.left, target.step)};
  const int64_t strips = ceil_div(grid.size(), kRows), count = taps.size(),
                depth = count * weight.depth() / kPerWord<T>;
  const Parts blocks =
      parts_of_at_most(kBlockBytes / (4 * kWidth * std::max<int64_t>(depth, 1)), weight.columns() / kWidth);

  struct Pixels {
    std::vector<Rows> sources;  // for each tap
    T* targets[kRows];
  };
  const auto multiply_strips = [&](const Filters<T>& filters, int64_t first, int64_t last, int64_t begin,
                                   int64_t end) __attribute__((flatten)) {
    Upcoming upcoming;
    Place place = grid[begin * kRows];
    const auto find_next = [&](Pixels& pixels) {
      upcoming.clear();
      pixels.sources.resize(count);
      for (int i = 0; i < kRows; ++i, ++place) {
        for (int64_t t = 0; t < count; ++t) {
          const Lattice& from = taps[t].source;
          const T* pixel = source.padded(place.image, from.top + place.y * from.step, from.left + place.x * from.step);
          pixels.sources[t][i] = reinterpret_cast<const float*>(pixel);
          upcoming.add(pixel, source.channels);
        }
        pixels.targets[i] =
            out.maps.find(place.image, target.top + place.y * target.step, target.left + place.x * target.step);
      }
      for (const T* pixel : pixels.targets) out.announce(upcoming, pixel, first, last);
      upcoming.spread_over((last - first) / kWidth * depth);
    };
    Pixels both[2];
    find_next(both[begin % 2]);
    for (int64_t strip = begin; strip < end; ++strip) {
      const Pixels& pixels = both[strip % 2];
      find_next(both[1 - strip % 2]);
      for (int64_t column = first; column < last; column += kWidth) {
        Sums sums = {};
        for (int64_t t = 0; t < count; ++t) {
          accumulate<T, 1>(sums, pixels.sources[t], filters.panel(t, column), filters.words, upcoming);
        }
        const auto write = out.writer(column);
#pragma GCC unroll 16
        for (int i = 0; i < kRows; ++i) write(pixels.targets[i], sums[i][0], sums[i][1]);
      }
    }
  };
  parallel_for(blocks.parts * strips, kRows * kWidth * (1 + depth / 16), [&](int64_t begin, int64_t end) {
    Filters<T> filters(weight, count, blocks.longest() * kWidth);  // each thread packs its own, straight into its cache
    for (int64_t block = begin / strips; block * strips < end; ++block) {
      const int64_t first = blocks.begin(block) * kWidth, last = blocks.end(block) * kWidth;
      filters.select(first, last);
      for (int64_t t = 0; t < count; ++t) filters.pack_tap(t, taps[t].number);
      multiply_strips(filters, first, last, std::max<int64_t>(begin - block * strips, 0),
                      std::min(end - block * strips, strips));
    }
  });
}

// A thread's part of a Winograd convolution: a chunk of tiles, transformed once and multiplied by blocks of panels.
template <class T>
class Chunk {
 public:
  Chunk(const Maps<T>& source, const Filters<T>& filters, const Output<T>& out, int64_t strips, int64_t panels)
      : source_(source),
        filters_(filters),
        out_(out),
        tiles_(winograd::tiles_of(source)),
        plane_size_(strips * kRows * filters.words + kLanes),
        patches_(winograd::kPlanes * plane_size_),
        products_(strips * panels * winograd::kPlanes * kRows * kWidth) {}

  [[gnu::flatten]] void transform(int64_t first_strip, int64_t last_strip) {
    first_ = first_strip * kRows, count_ = (last_strip - first_strip) * kRows;
    const int64_t channels = source_.channels, plane_size = plane_size_ * kPerWord<T>;
    Place tile = tiles_[first_];
    for (int64_t i = 0; i < count_; ++i, ++tile) {
      const auto pixels = winograd::pixels_of<4>(source_, tile);
      T* to = reinterpret_cast<T*>(patches_.get()) + i * channels;
      for (int64_t c = 0; c < channels; c += kLanes) {
        const auto planes = winograd::from_patch([&](int at) { return load(pixels[at] + c); });
#pragma GCC unroll 16
        for (int p = 0; p < winograd::kPlanes; ++p) store(to + p * plane_size + c, planes[p]);
      }
    }
  }

  // The output's channels [first, last).
  [[gnu::flatten]] void multiply(int64_t first, int64_t last) {
    const int64_t words = filters_.words;
    Upcoming upcoming;
    for (int p = 0; p < winograd::kPlanes; ++p) {
      upcoming.clear();
      const int next = (p + 1) % winograd::kPlanes;
      upcoming.add(filters_.panel(next, next ? first : last % out_.maps.channels), (last - first) * words);
      upcoming.add(patches_ + next * plane_size_, count_ * words);
      announce_pixels(upcoming, count_ * p / winograd::kPlanes, count_ * (p + 1) / winograd::kPlanes, first, last);
      upcoming.spread_over(count_ / kRows * (last - first) / kWidth * words);
      float* to = products_ + p * kRows * kWidth;
      for (int64_t row = 0; row < count_; row += kRows) {
        Rows rows;
        for (int i = 0; i < kRows; ++i) rows[i] = patches_ + p * plane_size_ + (row + i) * words;
        for (int64_t column = first; column < last; column += kWidth, to += winograd::kPlanes * kRows * kWidth) {
          Sums sums = {};
          accumulate<T, 1>(sums, rows, filters_.panel(p, column), words, upcoming);
          for_sums([&](int i, int half) { store(to + i * kWidth + half * kLanes, sums[i][half]); });
        }
      }
    }
  }

  [[gnu::flatten]] void write(int64_t first, int64_t last) const {
    Place tile = tiles_[first_];
    for (int64_t i = 0; i < count_; ++i, ++tile) {
      const auto pixels = targets(tile);
      const float* from = products_ + (i - i % kRows) * (last - first) * winograd::kPlanes + i % kRows * kWidth;
      for (int64_t column = first; column < last; column += kWidth, from += winograd::kPlanes * kRows * kWidth) {
        const auto a = winograd::to_tile([&](int p) { return load(from + p * kRows * kWidth); });
        const auto b = winograd::to_tile([&](int p) { return load(from + p * kRows * kWidth + kLanes); });
        const auto write = out_.writer(column);
#pragma GCC unroll 4
        for (int at = 0; at < 4; ++at) write(pixels[at], a[at], b[at]);
      }
    }
  }

 private:
  std::array<T*, 4> targets(const Place& tile) const {
    const auto at = [&](int y, int x) { return out_.maps.find(tile.image, 2 * tile.y + y, 2 * tile.x + x); };
    return {at(0, 0), at(0, 1), at(1, 0), at(1, 1)};
  }

  // Where the tiles [begin, end) will be written and, in the last block, what the same tiles of the next chunk read.
  void announce_pixels(Upcoming& upcoming, int64_t begin, int64_t end, int64_t first, int64_t last) const {
    Place tile = tiles_[first_ + begin], later = tiles_[first_ + count_ + begin];
    for (int64_t i = begin; i < end; ++i, ++tile, ++later) {
      for (const T* pixel : targets(tile)) out_.announce(upcoming, pixel, first, last);
      for (int y = 1; y <= 2 && last == out_.maps.channels; ++y) {
        upcoming.add(source_.find(later.image, 2 * later.y + y, 2 * later.x), 2 * source_.channels);
      }
    }
  }

  const Maps<T>& source_;
  const Filters<T>& filters_;
  const Output<T>& out_;
  const Grid tiles_;
  const int64_t plane_size_;
  const Scratch patches_;   // [planes, tiles, channels]
  const Scratch products_;  // [strips, panels, planes, kRows, kWidth]
  int64_t first_ = 0, count_ = 0;
};

template <class T>
void convolve_tiles(const Maps<T>& source, const Weight& weight, const Output<T>& out) {
  Filters<T> filters(weight, winograd::kPlanes, weight.columns());
  filters.select(0, weight.columns());
  filters.pack_winograd();
  const int64_t strips = ceil_div(winograd::tiles_of(source).size(), kRows);
  const Parts blocks = parts_of_at_most(kBlockColumns / kWidth, weight.columns() / kWidth);
  const Parts chunks = parts_of_at_most(std::min(kChunkTiles / kRows, strips * blocks.parts / thread_limit), strips);
  parallel_for(chunks.parts * blocks.parts, kRows * kWidth * filters.words, [&](int64_t begin, int64_t end) {
    Chunk<T> chunk(source, filters, out, chunks.longest(), blocks.longest());
    for (int64_t item = begin; item < end; ++item) {
      const int64_t index = item / blocks.parts, block = item % blocks.parts;
      if (item == begin || block == 0) chunk.transform(chunks.begin(index), chunks.end(index));
      chunk.multiply(blocks.begin(block) * kWidth, blocks.end(block) * kWidth);
      chunk.write(blocks.begin(block) * kWidth, blocks.end(block) * kWidth);
    }
  });
}

}  // namespace

void conv2d_folded(In x, In weight, In bias, In gamma, In beta, In mean, In variance, float eps, In residual,
                   int64_t stride, int64_t padding, int64_t dilation, bool relu, Out out) {
  const Window window{weight.sizes[2], weight.sizes[3], stride, padding, dilation};
  visit_elements(x, [&]<class T>(T) {
    const Maps<T> source(x);
    const Weight filters{weight, window, false};
    Output<T> output(out, bias, residual, relu);
    if (gamma) output.normalise(gamma, beta, mean, variance, eps);
    if (window.suits_winograd()) return convolve_tiles(source, filters, output);
    std::vector<Tap> taps;
    window.for_taps([&](int64_t tap, int64_t down, int64_t across) { taps.push_back({tap, {down, across, stride}}); });
    correlate(source, taps, filters, output, {0, 0, 1});
  });
}

void conv2d_forward(In x, In weight, In bias, int64_t stride, int64_t padding, int64_t dilation, Out out) {
  conv2d_folded(x, weight, bias, {}, {}, {}, {}, 0, {}, stride, padding, dilation, false, out);
}

void conv2d_input_gradient(In grad, In x, In weight, int64_t stride, int64_t padding, int64_t dilation, Out grad_x) {
  const Window window{weight.sizes[2], weight.sizes[3], stride, padding, dilation};
  visit_elements(x, [&]<class T>(T) {
    const Maps<T> source(grad);
    const Weight filters{weight, window, true};
    const Output<T> output(grad_x);
    if (window.suits_winograd()) return convolve_tiles(source, filters, output);
    // Pixels a whole stride apart were seen by the same taps, so no product is spent on the others.
    for (int64_t top = 0; top < std::min(stride, x.sizes[2]); ++top) {
      for (int64_t left = 0; left < std::min(stride, x.sizes[3]); ++left) {
        std::vector<Tap> taps;
        window.for_taps([&](int64_t tap, int64_t down, int64_t across) {
          if ((top - down) % stride || (left - across) % stride) return;
          taps.push_back({tap, {(top - down) / stride, (left - across) / stride, 1}});
        });
        correlate(source, taps, filters, output, {top, left, stride});
      }
    }
  });
}

}  // namespace fgvc::FGVC_ISA
