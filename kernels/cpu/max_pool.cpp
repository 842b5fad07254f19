// Spatial max pooling of channels-last maps. Each winner is kept as its tap's number, in a byte.
#include "kernels/cpu/convolution.h"

namespace fgvc::FGVC_ISA {
namespace {

constexpr Window kWindow{3, 3, 2, 1, 1};  // of ResNet's stem. As a constant, it leaves no division in the loops.

// A pixel that a tap joins to the one being written, as an offset into its maps.
struct Link {
  int64_t offset;
  float tap;
};

// Calls combine(offset, links) for each pixel of `written`, with the links that link(place, down, across) finds.
template <class T, class Find, class Combine>
void gather(const Maps<T>& written, const Maps<T>& read, Find link, Combine combine) {
  parallel_for(written.size(), written.channels, [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    std::vector<Link> links;
    Place place = written[begin];
    for (int64_t index = begin; index < end; ++index, ++place) {
      links.clear();
      kWindow.for_taps([&](int64_t tap, int64_t down, int64_t across) {
        if (const T* pixel = link(place, down, across)) links.push_back({pixel - read.data, float(tap)});
      });
      combine(index * written.channels, links);
    }
  });
}

}  // namespace

void max_pool_forward(In x, Out out, Out winners) {
  visit_floats(x, [&]<class T>(const T* from) {
    const Maps<T> source(x), target(out);
    const auto seen = [&](const Place& at, int64_t down, int64_t across) {
      return source.find(at.image, at.y * kWindow.stride + down, at.x * kWindow.stride + across);
    };
    gather(target, source, seen,
           [=, to = target.data, taps = winners.as<uint8_t>(), channels = target.channels](
               int64_t offset, const std::vector<Link>& links) {
             for_vectors(channels, [&](int64_t c, auto n) {
               Vec best = splat(-kInfinity), winner = splat(links[0].tap);
               for (const Link& link : links) {
                 const Vec value = load(from + link.offset + c, n);
                 const IntVec wins = (value > best) | (value != value);
                 best = wins ? value : best, winner = wins ? splat(link.tap) : winner;
               }
               prefetch(from + links.back().offset + c, 1024),
                   prefetch(from + links.back().offset + c, 1024 - channels);
               store(to + offset + c, best, n), store(taps + offset + c, winner, n);
             });
           });
  });
}

void max_pool_backward(In grad, In winners, int64_t, int64_t, Out grad_x) {
  visit_floats(grad, [&]<class T>(const T* from) {
    const Maps<T> source(grad), target(grad_x);
    const auto seen_by = [&](const Place& at, int64_t down, int64_t across) {
      const int64_t y = at.y - down, x = at.x - across;
      return y % kWindow.stride || x % kWindow.stride ? nullptr
                                                      : source.find(at.image, y / kWindow.stride, x / kWindow.stride);
    };
    gather(target, source, seen_by,
           [=, to = target.data, taps = winners.as<uint8_t>(), channels = target.channels](
               int64_t offset, const std::vector<Link>& links) {
             for_vectors(channels, [&](int64_t c, auto n) {
               Vec sum = {};
               for (const Link& link : links) {
                 sum += load(taps + link.offset + c, n) == link.tap ? load(from + link.offset + c, n) : Vec{};
               }
               store(to + offset + c, sum, n);
             });
           });
  });
}

}  // namespace fgvc::FGVC_ISA
