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

// `tables` is [3, 256].
void look_up(uint8_t* image, int64_t pixels, const uint8_t* tables) {
#if defined(__AVX512F__)
  Vec parts[3][4];  // with narrower vectors there would be so many that scalar code wins
  std::memcpy(parts, tables, sizeof parts);
  change_pixels(image, pixels, [&](BitVec old) FGVC_INLINE_LAMBDA {
    const auto entry = [&](int c) FGVC_INLINE_LAMBDA {
      const IntVec value = IntVec(old >> 8 * c), word = value >> 2;
      const Vec low = permute(parts[c][0], parts[c][1], word), high = permute(parts[c][2], parts[c][3], word);
      return (BitVec((value & 128) != 0 ? high : low) >> (BitVec(value) << 3 & 24) & 255) << 8 * c;
    };
    return entry(0) | entry(1) | entry(2);
  });
#else
  for (int64_t at = 0; at < 3 * pixels; at += 3) {
    for (int c = 0; c < 3; ++c) image[at + c] = tables[256 * c + image[at + c]];
  }
#endif
}

// One channel's table, from its histogram.
void level_table(const uint32_t* counts, int64_t pixels, bool equalize, uint8_t* table) {
  int low = 0, high = 255;
  while (!counts[low]) ++low;
  while (!counts[high]) --high;
  const int64_t step = (pixels - counts[high]) / 255;
  for (int64_t value = 0, darker = 0; value < 256; darker += counts[value++]) {
    float level = value;
    if (equalize && step > 0) level = (darker + step / 2) / step;
    if (!equalize && low < high) level = (value - low) / ((high - low) * (1.0f / 255));
    table[value] = uint8_t(clamped(level, 0, 255));
  }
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

// Equalises, or else stretches, each channel's histogram.
void adjust_levels(Out images, In chosen, bool equalize) {
  for_chosen(images, chosen, [&](int64_t, uint8_t* image, int64_t side) {
    uint32_t counts[6][256] = {};  // two to a channel, so that equal neighbours do not wait for each other
    const int64_t bytes = 3 * side * side;
    int64_t at = 0;
    for (; at + 12 <= bytes; at += 12) {
      for (int i = 0; i < 12; ++i) ++counts[i % 6][image[at + i]];
    }
    for (; at < bytes; ++at) ++counts[at % 3][image[at]];
    uint8_t tables[3 * 256];
    for (int c = 0; c < 3; ++c) {
      for (int value = 0; value < 256; ++value) counts[c][value] += counts[c + 3][value];
      level_table(counts[c], side * side, equalize, tables + 256 * c);
    }
    look_up(image, side * side, tables);
  });
}

// `tables` is uint8 [N, 3, 256].
void adjust_look_up(Out images, In chosen, In tables) {
  for_chosen(images, chosen, [&](int64_t n, uint8_t* image, int64_t side) {
    look_up(image, side * side, tables.as<uint8_t>() + n * 3 * 256);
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
    const std::unique_ptr<uint32_t[]> bordered(new uint32_t[pitch * pitch]);
    uint32_t* origin = bordered.get() + pitch + 1;
    for (int64_t y = -1; y < side + 2; ++y) {
      std::fill_n(origin + y * pitch - 1, pitch, 0);
      if (y < 0 || y >= side) continue;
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
