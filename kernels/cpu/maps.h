// Passes over dense [B, C, H, W] maps, written once for both layouts.
#pragma once

#include "kernels/cpu/matrix.h"

namespace fgvc::FGVC_ISA {

struct MapShape {
  int64_t batch, channels, positions;
  bool channels_last;

  // Throws unless `maps` is dense in one of the two layouts.
  explicit MapShape(const Tensor& maps)
      : batch(maps.sizes[0]),
        channels(maps.sizes[1]),
        positions(maps.sizes[2] * maps.sizes[3]),
        channels_last(maps.strides[1] == 1 && channels > 1) {
    const int64_t step = channels_last ? channels : 1;
    const int64_t dense[] = {size(), channels_last ? 1 : positions, maps.sizes[3] * step, step};
    for (int axis = 0; axis < 4; ++axis) {
      if (maps.sizes[axis] > 1 && maps.strides[axis] != dense[axis]) throw std::invalid_argument("maps must be dense");
    }
  }

  int64_t size() const { return channels * positions; }

  // One image of `maps` as [channels, positions]. It has this layout, but its own channel count.
  Matrix planes(const Tensor& maps, int64_t image) const {
    const int64_t count = maps.sizes[1];
    return channels_last ? row_major(maps, positions, count, image).t() : row_major(maps, count, positions, image);
  }
};

// One vector's place in an image. Its lanes run along the channels if `channels_last`, or else along the positions.
template <bool channels_last, class Count>
struct Site {
  static constexpr bool kChannelsLast = channels_last;
  int64_t image, channel, position;
  int64_t offset;  // from the start of the image
  Count count;
  bool streams = false;  // whether to write past the caches
  int64_t ahead = 2048;  // how many elements further on this pass will soon be

  // The lanes' elements in maps whose images lie `image_stride` apart.
  template <class T>
  FGVC_INLINE Vec read(const T* maps, int64_t image_stride) const {
    prefetch(maps + image * image_stride + offset, ahead);
    return load(maps + image * image_stride + offset, count);
  }

  template <class T>
  FGVC_INLINE void write(T* maps, int64_t image_stride, Vec values) const {
    T* to = maps + image * image_stride + offset;
    if (streams && uintptr_t(to) % (kLanes * sizeof(T)) == 0) return stream(to, values);
    prefetch(to, ahead);
    store(to, values, count);
  }

  // The lanes' entries in an array indexed by channel.
  FGVC_INLINE Vec per_channel(const float* values) const {
    if constexpr (channels_last) return load(values + channel, count);
    return splat(values[channel]);
  }

  FGVC_INLINE IntVec per_channel_integer(const int32_t* values) const {
    if constexpr (channels_last) return IntVec(load_bits(values + channel, count));
    return IntVec{} + values[channel];
  }

  FGVC_INLINE IntVec positions() const { return (channels_last ? IntVec{} : lane_indices()) + int32_t(position); }
};

// A vector of contiguous maps whose first `own` lanes end one channel, and whose other lanes begin the next.
struct Straddle : Site<false, Full> {
  int own;

  FGVC_INLINE Vec per_channel(const float* values) const {
    return first_lanes(own) ? splat(values[channel]) : splat(values[channel + 1]);
  }

  FGVC_INLINE IntVec per_channel_integer(const int32_t* values) const {
    return first_lanes(own) ? IntVec{} + values[channel] : IntVec{} + values[channel + 1];
  }

  FGVC_INLINE IntVec positions() const { return first_lanes(own) ? Site::positions() : lane_indices() - own; }
};

// `stride` lies between the images that are written.
template <bool channels_last, bool straddles, class Body>
[[gnu::flatten]] void sweep_lines(const MapShape shape, int64_t stride, bool streams, int64_t begin, int64_t end,
                                  const Body body) {
  const int64_t lines = channels_last ? shape.positions : shape.channels, length = shape.size() / lines;
  int64_t image = begin / lines, line = begin % lines;
  for (int64_t index = begin; index < end; ++index) {
    const auto site = [&](int64_t i, auto count) {
      return Site<channels_last, decltype(count)>{
          image, channels_last ? i : line, channels_last ? line : i, line * length + i, count, streams};
    };
    if (!straddles || length < 2 * kLanes) {
      for_overlapping_vectors(length, [&](int64_t i, auto count) { body(site(i, count)); });
    } else if constexpr (straddles) {
      // Vectors keep to the cache's lines and not to the channels, whose length is rarely a multiple of theirs.
      int64_t i = -(image * stride + line * length) & (kLanes - 1);
      if (line == 0 && i) body(site(0, Full{}));
      for (; i + kLanes <= length; i += kLanes) body(site(i, Full{}));
      if (i < length)
        line + 1 < lines ? body(Straddle{site(i, Full{}), int(length - i)}) : body(site(length - kLanes, Full{}));
    }
    if (++line == lines) line = 0, ++image;
  }
  end_streaming();
}

// Calls body(site) over all of the maps, to fill `written`. Sites may overlap, so `body` must not read what it writes.
// With `straddles`, a site may span two channels, so `body` must find them through the site's methods alone.
template <bool straddles = true, class Body>
void sweep(const MapShape& shape, const Tensor& written, const Body& body) {
  const int64_t lines = shape.channels_last ? shape.positions : shape.channels, length = shape.size() / lines;
  // An output that no cache can keep is not worth fetching only to overwrite it.
  constexpr int64_t kUncachedBytes = 24 << 20;
  const bool aligned = length % kLanes == 0 || (straddles && !shape.channels_last && length >= 2 * kLanes);
  const bool streams = aligned && written.numel() * element_size(written.dtype) >= kUncachedBytes;
  parallel_for(shape.batch * lines, length, [&](int64_t begin, int64_t end) {
    // The last runs first: they are what the pass before left in the cache.
    const int64_t run = ceil_div(256 * 1024, length);
    for (int64_t stop = end; stop > begin; stop -= run) {
      const auto pass = shape.channels_last ? sweep_lines<true, false, Body> : sweep_lines<false, straddles, Body>;
      pass(shape, written.strides[0], streams, std::max(stop - run, begin), stop, body);
    }
  });
}

// Reduces every channel over its positions. From `initial`, state = step(state, site) visits each element once. Then
// finish(state, site) gets either one channel per lane, or one channel spread over the lanes.
template <class State, class Step, class Finish>
void reduce_positions(const MapShape& shape, const State& initial, const Step& step, const Finish& finish) {
  if (!shape.channels_last) {
    return parallel_for(shape.batch * shape.channels, shape.positions, [&](int64_t begin, int64_t end) {
      [=]() __attribute__((flatten)) {
        int64_t image = begin / shape.channels, channel = begin % shape.channels;
        for (int64_t index = begin; index < end; ++index) {
          State state = initial;
          for_vectors(shape.positions, [&](int64_t i, auto count) {
            state = step(state, Site<false, decltype(count)>{image, channel, i, channel * shape.positions + i, count});
          });
          finish(state, Site<false, Full>{image, channel, 0, 0, {}});
          if (++channel == shape.channels) channel = 0, ++image;
        }
      }();
    });
  }
  // A few positions at a time: the states stay in registers across them, and memory is still read in long runs.
  constexpr int64_t kPositions = 8;
  const int64_t vectors = ceil_div(shape.channels, kLanes);
  parallel_for(shape.batch * vectors, kLanes * shape.positions, [&](int64_t begin, int64_t end) {
    [=]() __attribute__((flatten)) {
      const Scratch memory(vectors * sizeof(State) / sizeof(float));
      State* states = reinterpret_cast<State*>(memory.get());
      for (int64_t image = begin / vectors; image * vectors < end; ++image) {
        const int64_t first = std::max<int64_t>(begin - image * vectors, 0) * kLanes;
        const int64_t length = std::min((end - image * vectors) * kLanes, shape.channels) - first;
        std::fill_n(states, ceil_div(length, kLanes), initial);
        for (int64_t start = 0; start < shape.positions; start += kPositions) {
          const int64_t stop = std::min(start + kPositions, shape.positions);
          for_vectors(length, [&](int64_t i, auto count) {
            State state = states[i / kLanes];
            for (int64_t s = start; s < stop; ++s) {
              state = step(state, Site<true, decltype(count)>{image, first + i, s, s * shape.channels + first + i,
                                                              count, false, kPositions * shape.channels});
            }
            states[i / kLanes] = state;
          });
        }
        for_vectors(length, [&](int64_t i, auto count) {
          finish(states[i / kLanes], Site<true, decltype(count)>{image, first + i, 0, 0, count});
        });
      }
    }();
  });
}

// Stores a finished sum from reduce_positions into an array indexed by channel.
template <class Site>
FGVC_INLINE void store_sum(float* per_channel, Vec sum, const Site& site) {
  if constexpr (Site::kChannelsLast) return store(per_channel + site.channel, sum, site.count);
  per_channel[site.channel] = lane_sum(sum);
}

}  // namespace fgvc::FGVC_ISA
