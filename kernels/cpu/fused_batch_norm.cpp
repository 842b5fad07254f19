#include <cmath>

#include "kernels/cpu/maps.h"

namespace fgvc::FGVC_ISA {
namespace {

// The rows of `statistics` [5, C].
struct Statistics {
  float *mean, *unbiased_variance, *inverse_std, *scale, *bias;

  explicit Statistics(const Tensor& rows)
      : mean(rows.as<float>()),
        unbiased_variance(mean + rows.sizes[1]),
        inverse_std(unbiased_variance + rows.sizes[1]),
        scale(inverse_std + rows.sizes[1]),
        bias(scale + rows.sizes[1]) {}
};

struct Pair {
  Vec first, second;
};

// Sums the pair that terms(site) gives over each image's positions, into `sums` [2, B, C].
template <class Terms>
void sum_pairs(const MapShape shape, float* sums, Terms terms) {
  reduce_positions(
      shape, Pair{},
      [=](Pair total, const auto& site) {
        const Pair term = terms(site);
        return Pair{total.first + term.first, total.second + term.second};
      },
      [=](Pair total, const auto& site) {
        store_sum(sums + site.image * shape.channels, total.first, site);
        store_sum(sums + (shape.batch + site.image) * shape.channels, total.second, site);
      });
}

// The gated, normalised map is (x − mean)·slope + shift, with a slope and a shift for each image and channel.
class Line {
 public:
  Line(const MapShape& shape, const Statistics& statistics, const float* gate)
      : channels_(shape.channels),
        mean_(statistics.mean),
        slope_(shape.batch * channels_),
        shift_(shape.batch * channels_) {
    for (int64_t row = 0; row < shape.batch * channels_; row += channels_) {
      for (int64_t c = 0; c < channels_; ++c) {
        const float factor = gate ? gate[row + c] : 1;
        slope_[row + c] = factor * statistics.scale[c];
        shift_[row + c] = factor * statistics.bias[c];
      }
    }
  }

  struct Point {
    Vec centred, slope, value;
  };

  // A function from a site to its Point, which passes can copy.
  template <class T>
  auto along(const T* x, int64_t size) const {
    return [=, channels = channels_, mean = mean_, slopes = slope_.get(), shifts = shift_.get()](const auto& site) {
      const Vec centred = site.read(x, size) - site.per_channel(mean);
      const Vec slope = site.per_channel(slopes + site.image * channels);
      return Point{centred, slope, fma(centred, slope, site.per_channel(shifts + site.image * channels))};
    };
  }

 private:
  int64_t channels_;
  const float* mean_;
  Scratch slope_, shift_;
};

// Each image's sums of d and d², where d = x − origin. One of the channel's own values is the origin, so a mean far
// from zero cancels nothing.
template <class T>
void sum_deviations(const MapShape shape, const T* x, float* origins, float* sums) {
  const int64_t middle = shape.positions / 2, channels = shape.channels;
  for (int64_t image = 0; image < shape.batch; ++image) {
    const T* maps = x + image * shape.size();
    float* row = origins + image * channels;
    if (shape.channels_last) {
      for_vectors(channels, [&](int64_t c, auto n) { store(row + c, load(maps + middle * channels + c, n), n); });
    } else {
      for (int64_t c = 0; c < channels; ++c) row[c] = load(maps + c * shape.positions + middle, 1)[0];
    }
  }
  sum_pairs(shape, sums, [=](const auto& site) {
    Vec deviation = site.read(x, shape.size()) - site.per_channel(origins + site.image * channels);
    if (site.count != kLanes) deviation = first_lanes(site.count) ? deviation : Vec{};
    return Pair{deviation, deviation * deviation};
  });
}

}  // namespace

void fused_batch_norm_squeeze(In x, In weight, In bias, In running_mean, In running_var, float eps, bool gated, bool,
                              Out means, Out maps_link, Out sums_link, Out offsets, Out statistics) {
  for (const Tensor& link : {maps_link, sums_link}) std::memset(link.data, 0, element_size(link.dtype));
  const MapShape shape(x);
  const Statistics found(statistics);
  const int64_t channels = shape.channels, entries = shape.batch * channels;
  const bool training = !running_mean;
  const float per_position = 1.0f / shape.positions, count = float(shape.batch) * shape.positions;
  const Scratch origins(entries), sums(2 * entries), gamma = read_all(weight), beta = read_all(bias);
  const Scratch given_mean = read_all(training ? weight : running_mean),
                given_variance = read_all(training ? weight : running_var);
  if (training || gated)
    visit_floats(x, [&](const auto* data) { sum_deviations(shape, data, origins.get(), sums.get()); });

  for_vectors(channels, [&](int64_t c, auto n) {
    const auto offset_from = [&](Vec centre, int64_t i) {
      return load(origins + i, n) - centre + load(sums + i, n) * per_position;
    };
    Vec mean = load(given_mean + c), variance = load(given_variance + c);
    if (training) {
      const Vec origin = load(origins + c, n);
      Vec total = {}, squares = {};
      for (int64_t i = c; i < entries; i += channels) total += offset_from(origin, i);
      mean = origin + total / float(shape.batch);
      for (int64_t i = c; i < entries; i += channels) {  // within each image, and between them
        const Vec sum = load(sums + i, n), offset = offset_from(mean, i);
        squares += max(Vec{}, load(sums + entries + i, n) - sum * sum * per_position);
        squares += offset * offset * float(shape.positions);
      }
      variance = squares / count;
    }
    const Vec inverse_std = 1 / sqrt(variance + eps), scale = load(gamma + c) * inverse_std;
    store(found.mean + c, mean, n);
    store(found.unbiased_variance + c, training ? variance * (count / (count - 1)) : variance, n);
    store(found.inverse_std + c, inverse_std, n);
    store(found.scale + c, scale, n);
    store(found.bias + c, load(beta + c), n);
    for (int64_t i = c; gated && i < entries; i += channels) {
      store(offsets.as<float>() + i, offset_from(mean, i), n);
      store(means.as<float>() + i, fma(offset_from(mean, i), scale, load(beta + c)), n);
    }
  });
}

void fused_batch_norm_scale(In, In, In gate, In residual, In x, In statistics, bool relu, Out out) {
  const MapShape shape(x);
  const Line line(shape, Statistics(statistics), gate.as<float>());
  visit_floats(x, [&]<class T>(const T* data) {
    sweep(shape, out,
          [=, point = line.along(data, shape.size()), added = residual.as<T>(), to = out.as<T>(),
           floor = splat(relu ? 0 : -kInfinity)](const auto& site) {
            const Vec value = point(site).value;
            site.write(to, shape.size(), max(floor, added ? value + site.read(added, shape.size()) : value));
          });
  });
}

void fused_batch_norm_reduce(In grad, In x, In out, In gate, In statistics, bool rectified, Out sums, Out grad_gate,
                             Out masked) {
  const MapShape shape(x);
  const Statistics found(statistics);
  const Line line(shape, found, gate.as<float>());
  const int64_t size = shape.size(), entries = shape.batch * shape.channels;
  float* totals = sums.as<float>();
  visit_floats(x, [&]<class T>(const T* data) {
    const T* upstream = grad.as<T>();
    if (out) {
      return sum_pairs(shape, totals, [=, result = out.as<T>(), to = masked.as<T>()](const auto& site) {
        const Vec g = site.read(result, size) <= 0 ? Vec{} : site.read(upstream, size);
        site.write(to, size, g);
        return Pair{g, g * (site.read(data, size) - site.per_channel(found.mean))};
      });
    }
    sum_pairs(shape, totals, [=, point = line.along(data, size)](const auto& site) {
      const Line::Point at = point(site);
      Vec g = site.read(upstream, size);
      if (rectified) g = at.value <= 0 ? Vec{} : g;
      return Pair{g, g * at.centred};
    });
  });
  if (!gate) return void(std::fill_n(totals + 2 * entries, entries, 1.0f));
  std::copy_n(gate.as<float>(), entries, totals + 2 * entries);
  for (int64_t row = 0; row < entries; row += shape.channels) {
    for (int64_t c = 0; c < shape.channels; ++c) {
      grad_gate.as<float>()[row + c] = found.bias[c] * totals[row + c] + found.scale[c] * totals[entries + row + c];
    }
  }
}

void fused_batch_norm_spread(In grad, In sums, In grad_means, In x, In offsets, In statistics, bool training,
                             bool rectified, Out grad_x, Out grad_affine) {
  const MapShape shape(x);
  const Statistics found(statistics);
  const int64_t size = shape.size(), channels = shape.channels, entries = shape.batch * channels;
  const float *plain = sums.as<float>(), *weighted = plain + entries, *gate = weighted + entries;
  const float per_element = training ? 1 / (float(shape.batch) * shape.positions) : 0;

  // grad_x = grad·slope + (x − mean)·tilt + level
  const Scratch tilts(channels), levels(entries);
  for_vectors(channels, [&](int64_t c, auto n) {
    const auto of_mean = [&](int64_t i) { return grad_means ? load(grad_means.as<float>() + i, n) : Vec{}; };
    Vec grad_bias = {}, grad_scale = {};
    for (int64_t i = c; i < entries; i += channels) {
      grad_bias += fma(load(gate + i, n), load(plain + i, n), of_mean(i));
      grad_scale += load(gate + i, n) * load(weighted + i, n);
      if (grad_means) grad_scale += of_mean(i) * load(offsets.as<float>() + i, n);
    }
    const Vec inverse_std = load(found.inverse_std + c, n), scale = load(found.scale + c, n);
    store(grad_affine.as<float>() + c, grad_scale * inverse_std, n);
    store(grad_affine.as<float>() + channels + c, grad_bias, n);
    store(tilts + c, -per_element * grad_scale * inverse_std * inverse_std * scale, n);
    for (int64_t i = c; i < entries; i += channels) {
      store(levels + i, scale * (of_mean(i) / float(shape.positions) - per_element * grad_bias), n);
    }
  });

  const Line line(shape, found, gate);
  visit_floats(x, [&]<class T>(const T* data) {
    sweep(shape, grad_x,
          [=, point = line.along(data, size), upstream = grad.as<T>(), to = grad_x.as<T>(), tilt = tilts.get(),
           level = levels.get()](const auto& site) {
            const Line::Point at = point(site);
            Vec g = site.read(upstream, size);
            if (rectified) g = at.value <= 0 ? Vec{} : g;
            const Vec shared = fma(at.centred, site.per_channel(tilt), site.per_channel(level + site.image * channels));
            site.write(to, size, fma(g, at.slope, shared));
          });
  });
}

}  // namespace fgvc::FGVC_ISA
