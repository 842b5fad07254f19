// The loader's adjustments, called by fgvc_fast/data/in_place.py. `images` is uint8 [B, side, side, 3], `chosen` int64
// [N], and every other tensor has a row for each chosen image. The arithmetic keeps the order of adjustments.py and
// fuses no product, so every instruction set gives the same bytes.
#include "kernels/cpu/load_store.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/pixels.h"

namespace fgvc::FGVC_ISA {
namespace {

// Calls body(n, image, side) for each chosen image.
template <class Body>
void for_chosen(In images, In chosen, Body body) {
  const int64_t side = images.sizes[1], bytes = 3 * side * side;
  parallel_for(chosen.sizes[0], bytes, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) body(n, images.as<uint8_t>() + chosen.as<int64_t>()[n] * bytes, side);
  });
}

template <class Change>
FGVC_INLINE void change_pixels(uint8_t* image, int64_t pixels, Change change) {
  for_vectors(pixels, [&](int64_t at, auto count) FGVC_INLINE_LAMBDA {
    store_pixels(image + 3 * at, change(load_pixels(image + 3 * at, count)), count);
  });
}

// These three take floats or vectors. Rounding is to the nearest, ties to even, for magnitudes under 2²².
template <class V>
FGVC_INLINE V rounded(V v) {
  return v + 0x1.8p23f - 0x1.8p23f;
}

template <class V>
FGVC_INLINE V clamped(V v, float low, float high) {
  v = v > low ? v : V{} + low;  // NaN too
  return v < high ? v : V{} + high;
}

template <class V>
FGVC_INLINE V blend(V value, V other, float factor) {
  return clamped((value - other) * factor + other, 0, 255);
}

FGVC_INLINE Vec floored(Vec v) { return rounded(v) > v ? rounded(v) - 1 : rounded(v); }

FGVC_INLINE IntVec grey(BitVec pixels) {
  const Vec sum = 0.2989f * channel(pixels, 0) + 0.587f * channel(pixels, 1) + 0.114f * channel(pixels, 2);
  return __builtin_convertvector(sum, IntVec);
}

float mean_grey(const uint8_t* image, int64_t side) {
  int64_t total = 0;
  for (int64_t y = 0; y < side; ++y, image += 3 * side) {
    IntVec sums = {};
    for_vectors(side,
                [&](int64_t x, auto count) FGVC_INLINE_LAMBDA { sums += grey(load_pixels(image + 3 * x, count)); });
    for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
  }
  return float(total) / float(side * side);
}

// An index beyond either edge, reflected. Under three pixels the reflection could fall outside too.
int64_t reflected(int64_t index, int64_t side) {
  return std::max<int64_t>(side - 1 - std::abs(side - 1 - std::abs(index)), 0);
}

}  // namespace

// Saturation: a blend with each pixel's grey. Or contrast: with the image's mean grey.
void adjust_blend(Out images, In chosen, In factors, bool with_mean) {
  for_chosen(images, chosen, [&](int64_t n, uint8_t* image, int64_t side) {
    const float factor = factors.as<float>()[n], mean = with_mean ? mean_grey(image, side) : 0;
    change_pixels(image, side * side, [=](BitVec pixels) FGVC_INLINE_LAMBDA {
      const Vec other = with_mean ? splat(mean) : to_float(grey(pixels));
      return from_channels([&](int c) FGVC_INLINE_LAMBDA { return blend(channel(pixels, c), other, factor); });
    });
  });
}

// `counts` is int64 [N, 3, 256].
void adjust_count(In images, In chosen, Out counts) {
  for_chosen(images, chosen, [&](int64_t n, const uint8_t* image, int64_t side) {
    constexpr int kTallies = 12;  // four to a channel, so that equal neighbours do not wait for each other
    uint32_t tallies[kTallies][256 + 16] = {};  // padded, or equal values would share their addresses' low bits
    const int64_t bytes = 3 * side * side;
    int64_t at = 0;
    for (; at + kTallies <= bytes; at += kTallies) {
      for (int i = 0; i < kTallies; ++i) ++tallies[i][image[at + i]];
    }
    for (; at < bytes; ++at) ++tallies[at % 3][image[at]];
    int64_t* totals = counts.as<int64_t>() + n * 3 * 256;
    std::fill_n(totals, 3 * 256, 0);
    for (int i = 0; i < kTallies; ++i) {
      for (int value = 0; value < 256; ++value) totals[i % 3 * 256 + value] += tallies[i][value];
    }
  });
}

// `tables` is uint8 [N, 3, 256].
void adjust_look_up(Out images, In chosen, In tables) {
  for_chosen(images, chosen, [&](int64_t n, uint8_t* image, int64_t side) {
    // A channel's table fits four of the widest vectors. Narrower ones would lose to scalar code.
    std::conditional_t<kLanes == 16, Vec[3][4], uint8_t[3][256]> table;
    std::memcpy(table, tables.as<uint8_t>() + n * sizeof table, sizeof table);
#if defined(__AVX512F__)
    change_pixels(image, side * side, [&](BitVec pixels) FGVC_INLINE_LAMBDA {
      const auto entry = [&](int c) FGVC_INLINE_LAMBDA {
        const IntVec value = IntVec(pixels >> 8 * c), word = value >> 2;
        const Vec low = permute(table[c][0], table[c][1], word), high = permute(table[c][2], table[c][3], word);
        return (BitVec(value & 128 ? high : low) >> (value << 3 & 24) & 255) << 8 * c;
      };
      return entry(0) | entry(1) | entry(2);
    });
#else
    for (int64_t at = 0; at < 3 * side * side; at += 3) {
      for (int c = 0; c < 3; ++c) image[at + c] = table[c][image[at + c]];
    }
#endif
  });
}

// The next three treat all channels alike, in loops over bytes that the compiler vectorises.

// `sequence` is int16, and long enough for an image from each of `starts`.
void adjust_noise(Out images, In chosen, In starts, In sequence) {
  for_chosen(images, chosen, [&](int64_t n, uint8_t* image, int64_t side) {
    const int16_t* noise = sequence.as<int16_t>() + int64_t(starts.as<float>()[n]);
    for (int64_t i = 0; i < 3 * side * side; ++i) image[i] = uint8_t(std::clamp<int16_t>(image[i] + noise[i], 0, 255));
  });
}

void adjust_sharpness(Out images, In chosen, In factors) {
  for_chosen(images, chosen, [&](int64_t n, uint8_t* image, int64_t side) {
    const float factor = factors.as<float>()[n];
    const int64_t width = 3 * side;
    const std::vector<uint8_t> before(image, image + side * width);
    std::vector<int16_t> column_sums(width);
    int16_t* sums = column_sums.data();
    for (int64_t y = 1; y < side - 1; ++y) {
      const uint8_t* from = before.data() + y * width;
      for (int64_t i = 0; i < width; ++i) sums[i] = from[i - width] + from[i] + from[i + width];
      for (int64_t i = 3; i < width - 3; ++i) {
        const uint16_t smooth = uint16_t(sums[i - 3] + sums[i] + sums[i + 3] + 4 * from[i] + 6) / 13;
        image[y * width + i] = uint8_t(blend<float>(from[i], smooth, factor));
      }
    }
  });
}

// `near` and `far` weigh the pixels one and two away, against 1 for the centre.
void adjust_blur(Out images, In chosen, In near, In far) {
  for_chosen(images, chosen, [&](int64_t n, uint8_t* image, int64_t side) {
    const float one = near.as<float>()[n], two = far.as<float>()[n], total = 1 + 2 * (one + two);
    const auto weigh = [=](auto a, auto b, auto c, auto d, auto e) { return (a + e) * two + (b + d) * one + c; };
    const int64_t width = 3 * side;
    const std::vector<uint8_t> before(image, image + side * width);
    const Scratch padded(width + 12);
    float* sums = padded + 6;
    for (int64_t y = 0; y < side; ++y) {
      const auto row = [&](int down) { return before.data() + reflected(y + down, side) * width; };
      const uint8_t *a = row(-2), *b = row(-1), *c = row(0), *d = row(1), *e = row(2);
      for (int64_t i = 0; i < width; ++i) sums[i] = weigh(a[i], b[i], c[i], d[i], e[i]);
      for (int64_t x : {int64_t{-2}, int64_t{-1}, side, side + 1}) {
        std::copy_n(sums + 3 * reflected(x, side), 3, sums + 3 * x);
      }
      for (int64_t i = 0; i < width; ++i) {
        const float sum = weigh(sums[i - 6], sums[i - 3], sums[i], sums[i + 3], sums[i + 6]);
        image[y * width + i] = uint8_t(rounded(sum / (total * total)));
      }
    }
  });
}

// `matrices` is [N, 2, 3].
void adjust_warp(Out images, In chosen, In matrices, bool bilinear) {
  for_chosen(images, chosen, [&](int64_t n, uint8_t* image, int64_t side) {
    // A copy with a word for each pixel and a black border, onto which all points outside are clamped.
    const int pitch = int(side + 3);
    std::vector<uint32_t> bordered(pitch * pitch);
    uint32_t* origin = bordered.data() + pitch + 1;
    for (int64_t y = 0; y < side; ++y) {
      for_vectors(side, [&](int64_t x, auto count) FGVC_INLINE_LAMBDA {
        store_bits(origin + y * pitch + x, load_pixels(image + 3 * (y * side + x), count), count);
      });
    }
    const Scratch steps(side);
    for (int64_t i = 0; i < side; ++i) steps[i] = float(2 * i + 1) / side - 1;
    float matrix[2][3];
    std::memcpy(matrix, matrices.as<float>() + 6 * n, sizeof matrix);

    const auto sample = [&](Vec x, Vec y) FGVC_INLINE_LAMBDA {
      const Vec left = bilinear ? floored(x) : rounded(x), top = bilinear ? floored(y) : rounded(y);
      const IntVec at = __builtin_convertvector(top, IntVec) * pitch + __builtin_convertvector(left, IntVec);
      const BitVec nw = gather(origin, at);
      if (!bilinear) return nw;
      const BitVec ne = gather(origin + 1, at), sw = gather(origin + pitch, at), se = gather(origin + pitch + 1, at);
      const Vec east = x - left, west = 1 - east, south = y - top, north = 1 - south;
      return from_channels([&](int c) FGVC_INLINE_LAMBDA {
        return rounded(channel(nw, c) * (north * west) + channel(ne, c) * (north * east) +
                       channel(sw, c) * (south * west) + channel(se, c) * (south * east));
      });
    };
    for (int64_t y = 0; y < side; ++y) {
      for_vectors(side, [&](int64_t x, auto count) FGVC_INLINE_LAMBDA {
        const auto source = [&](const float* by) FGVC_INLINE_LAMBDA {
          const Vec share = by[0] * load(steps + x, count) + (by[1] * steps[y] + by[2]);  // the edges are at ±1
          return clamped((share + 1) * (0.5f * side) - 0.5f, -1, side);
        };
        store_pixels(image + 3 * (y * side + x), sample(source(matrix[0]), source(matrix[1])), count);
      });
    }
  });
}

}  // namespace fgvc::FGVC_ISA
