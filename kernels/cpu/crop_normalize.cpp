// A vector carries as many whole pixels as fit in it. Each lane then keeps its channel along a row, and a mirror is one
// permutation. The spare lanes are stored too, and overwritten by the next vector.
#include "kernels/cpu/load_store.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/pixels.h"

namespace fgvc::FGVC_ISA {
namespace {

constexpr int kPixels = kLanes / 3;
constexpr int64_t kRowsAhead = 4;  // rows are short and apart, so the processor's own prefetcher starts too late
constexpr int64_t kCacheLine = 64;

struct Window {
  int64_t corner, width, mirrored, upended;

  bool fits(int64_t size, int64_t count) const {
    return corner >= 0 && corner < count && width >= 0 && width <= count && corner + (size - 1) * width + size <= count;
  }
};

Vec by_channel(const std::vector<float>& values) {
  Vec lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = values[lane % 3];
  return lanes;
}

template <bool kMirrored>
void copy_row(const uint8_t* from, uint8_t* to, int64_t size) {
  if constexpr (!kMirrored) return void(std::memcpy(to, from, 3 * size));
  for_overlapping_vectors(size, [&](int64_t x, auto count) FGVC_INLINE_LAMBDA {
    const Vec pixels = Vec(load_pixels(from + 3 * (size - x - count), count));
    store_pixels(to + 3 * x, BitVec(permute(pixels, (count - 1) - lane_indices())), count);
  });
}

template <bool kMirrored, class T>
void convert_row(const uint8_t* from, T* to, int64_t size, Vec mean, Vec scale) {
  if constexpr (std::is_same_v<T, uint8_t>) return copy_row<kMirrored>(from, to, size);  // bytes are never normalised
  const IntVec backwards = lane_indices() % 3 - lane_indices() / 3 * 3;
  const auto convert = [&](int64_t x, int pixels, auto count) FGVC_INLINE_LAMBDA {
    Vec values = load(from + 3 * (kMirrored ? size - x - pixels : x), count);
    if constexpr (kMirrored) values = permute(values, backwards + 3 * (pixels - 1));
    store(to + 3 * x, (values - mean) * scale, count);
  };
  // At either end, the spare lanes would lie outside the row.
  int64_t x = std::min<int64_t>(kPixels, size);
  convert(0, int(x), int(3 * x));
  for (; x + kPixels < size; x += kPixels) convert(x, kPixels, Full{});
  if (x < size) convert(x, int(size - x), int(3 * (size - x)));
}

}  // namespace

void crop_normalize_forward(In pixels, In windows, int64_t size, const std::vector<float>& mean,
                            const std::vector<float>& scale, DType dtype, Out squares) {
  const Vec means = by_channel(mean), scales = by_channel(scale);
  const auto fill = [&]<class T>(T* out) {
    parallel_for(windows.sizes[0] * size, 3 * size, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t* fields = windows.as<int64_t>() + row / size * 4;
        const Window window{fields[0], fields[1], fields[2], fields[3]};
        T* to = out + row * 3 * size;
        if (!window.fits(size, pixels.sizes[0])) {
          std::fill_n(to, 3 * size, T{});
          continue;
        }
        const int64_t y = window.upended ? size - 1 - row % size : row % size;
        const uint8_t* from = pixels.as<uint8_t>() + 3 * (window.corner + y * window.width);
        const int64_t ahead = (window.upended ? -kRowsAhead : kRowsAhead) * 3 * window.width;
        for (int64_t byte = 0; byte < 3 * size; byte += kCacheLine) prefetch(from + byte, ahead);
        (window.mirrored ? convert_row<true, T> : convert_row<false, T>)(from, to, size, means, scales);
      }
    });
  };
  dtype == DType::uint8 ? fill(squares.as<uint8_t>()) : visit_floats(squares, fill);
}

}  // namespace fgvc::FGVC_ISA
