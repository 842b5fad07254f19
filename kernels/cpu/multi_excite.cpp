#include "kernels/cpu/maps.h"
#include "kernels/cpu/matmul.h"

namespace fgvc::FGVC_ISA {
namespace {

// ---- Passes over the maps. Per-gate arrays are [P, B, C]; `stack` is [B, P, C, H, W]. ----

template <class T>
void squeeze(const MapShape shape, const T* x, float* mean) {
  reduce_positions(
      shape, Vec{}, [=](Vec sum, const auto& site) { return sum + site.read(x, shape.size()); },
      [=](Vec sum, const auto& site) {
        store_sum(mean + site.image * shape.channels, sum / float(shape.positions), site);
      });
}

// A NaN needs no care in the peak: it reaches every output of its image through the mean.
template <class T>
void squeeze_with_peak(const MapShape shape, const T* x, float* mean, float* peak, int32_t* peak_position) {
  struct State {
    Vec sum, peak;
    IntVec position;
  };
  const auto step = [=]<class Site>(State state, const Site& site) {
    const Vec v = site.read(x, shape.size());
    const Vec candidate = Site::kChannelsLast || site.count == kLanes ? v : first_lanes(site.count) ? v : state.peak;
    return State{state.sum + v, max(candidate, state.peak), candidate > state.peak ? site.positions() : state.position};
  };
  const auto finish = [=]<class Site>(State state, const Site& site) {
    const int64_t row = site.image * shape.channels, entry = row + site.channel;
    store_sum(mean + row, state.sum / float(shape.positions), site);
    if constexpr (Site::kChannelsLast) {
      store(peak + entry, state.peak, site.count);
      store_bits(peak_position + entry, BitVec(state.position), site.count);
    } else {
      const float best = peak[entry] = lane_max(state.peak);
      peak_position[entry] = lane_min(state.peak == best ? state.position : IntVec{} + INT32_MAX);
    }
  };
  reduce_positions(shape, State{Vec{}, splat(-kInfinity), IntVec{}}, step, finish);
}

template <class T>
void scale(const MapShape shape, const T* x, const float* gates, const Tensor stack) {
  sweep(shape, stack, [=, out = stack.as<T>()](const auto& site) {
    const Vec v = site.read(x, shape.size());
    for (int64_t p = 0; p < stack.sizes[1]; ++p) {
      const Vec gate = site.per_channel(gates + (p * shape.batch + site.image) * shape.channels);
      site.write(out + p * stack.strides[1], stack.strides[0], gate * v);
    }
  });
}

// grad_gates = Σ over positions of stack ⊙ x, for `together` gates from `first` in one pass over x.
template <int together, class T>
void correlate(const MapShape shape, const T* x, const Tensor stack, int64_t first, float* grad_gates) {
  struct State {
    Vec sums[together];
  };
  const auto step = [=, grad = stack.as<T>() + first * stack.strides[1]](State state, const auto& site) {
    const Vec v = site.read(x, shape.size());
    for (int p = 0; p < together; ++p) {
      state.sums[p] = fma(site.read(grad + p * stack.strides[1], stack.strides[0]), v, state.sums[p]);
    }
    return state;
  };
  reduce_positions(shape, State{}, step, [=](State state, const auto& site) {
    for (int p = 0; p < together; ++p) {
      store_sum(grad_gates + ((first + p) * shape.batch + site.image) * shape.channels, state.sums[p], site);
    }
  });
}

// grad_x = the mean's gradient, given per position, plus direct(site).
template <class T, class Direct>
void spread(const MapShape shape, const float* per_position, const Tensor& grad_x, Direct direct) {
  sweep(shape, grad_x, [=, out = grad_x.as<T>()](const auto& site) {
    site.write(out, shape.size(), site.per_channel(per_position + site.image * shape.channels) + direct(site));
  });
}

// ---- The gates ----

// For each gate: what the earlier ones left, and so its input (left ⊙ mean) and its effect (left ⊙ sigmoid).
struct Gates {
  int64_t count, batch, channels, width, size;
  bool complementary;
  float *mean, *hidden, *sigmoids;
  Scratch left, input, effect;

  Gates(In mean, In hidden, In sigmoids, bool complementary)
      : count(hidden.sizes[0]),
        batch(hidden.sizes[1]),
        channels(mean.sizes[1]),
        width(hidden.sizes[2]),
        size(batch * channels),
        complementary(complementary && count > 1),
        mean(mean.as<float>()),
        hidden(hidden.as<float>()),
        sigmoids(sigmoids.as<float>()),
        left(this->complementary ? count * size : 0),
        input(this->complementary ? size : 0),
        effect(this->complementary ? count * size : 0) {}

  Matrix hidden_of(int64_t p) const { return row_major(hidden + p * batch * width, batch, width); }
  const float* effects() const { return complementary ? effect.get() : sigmoids; }

  // Needs `settle` of the earlier gates.
  Matrix input_of(int64_t p) const {
    if (!complementary || p == 0) return row_major(mean, batch, channels);
    for (int64_t i = 0; i < size; ++i) input[i] = left[p * size + i] * mean[i];
    return row_major(input.get(), batch, channels);
  }

  // Call in order, once gate p's sigmoids are known.
  void settle(int64_t p) const {
    if (!complementary) return;
    if (p == 0) std::fill_n(left.get(), size, 1.0f);
    for (int64_t i = p * size; i < (p + 1) * size; ++i) effect[i] = left[i] * sigmoids[i];
    if (p + 1 == count) return;
    for (int64_t i = p * size; i < (p + 1) * size; ++i) left[i + size] = left[i] * (1 - sigmoids[i]);
  }
};

template <class Activation>
void linear(const Matrix& input, const Matrix& weight, const float* bias, Activation activation, const Matrix& out) {
  matmul(input, weight, out, [&](const Tile& tile) {
    tile.update([&](int64_t, int64_t j, Vec v, int count) { return activation(v + load(bias + j, count)); });
  });
}

// The gradients of layer p's weight and bias.
void linear_backward(const Matrix& grad, const Matrix& input, int64_t p, Out grad_weight, Out grad_bias) {
  matmul(grad.t(), input.t(), row_major(grad_weight, grad.columns, input.columns, p));
  const Scratch sums(grad.columns + kLanes, 0);
  for (int64_t row = 0; row < grad.rows; ++row) {
    for (int64_t j = 0; j < grad.columns; ++j) sums[j] += static_cast<float*>(grad.data)[row * grad.columns + j];
  }
  write_block(sums, 0, row_major(grad_bias, 1, grad.columns, p));
}

}  // namespace

void multi_excite_forward(In x, In w1, In b1, In w2, In b2, bool complementary, std::string_view pool, Out out,
                          Out mean, Out peak, Out peak_position, Out hidden, Out sigmoids) {
  const MapShape shape(x);
  const Gates gates(mean, hidden, sigmoids, complementary);
  const int64_t channels = gates.channels, width = gates.width;
  visit_floats(x, [&](const auto* data) {
    if (pool != "max") return squeeze(shape, data, gates.mean);
    squeeze_with_peak(shape, data, gates.mean, peak.as<float>(), peak_position.as<int32_t>());
  });

  const Scratch first_bias = read_all(b1), second_bias = read_all(b2);
  for (int64_t p = 0; p < gates.count; ++p) {
    linear(
        gates.input_of(p), row_major(w1, width, channels, p), first_bias + p * width,
        [](Vec v) { return max(Vec{}, v); }, gates.hidden_of(p));
    linear(
        gates.hidden_of(p), row_major(w2, channels, width, p), second_bias + p * channels,
        [](Vec v) { return sigmoid(v); }, row_major(sigmoids, shape.batch, channels, p));
    gates.settle(p);
  }

  visit_floats(x, [&]<class T>(const T* data) {
    if (pool == "none") return scale(shape, data, gates.effects(), out);
    for (int64_t row = 0; row < shape.batch * gates.count; ++row) {
      const int64_t image = row / gates.count, p = row % gates.count;
      const float* pooled = (pool == "max" ? peak : mean).as<float>() + image * channels;
      const float* effect = gates.effects() + p * gates.size + image * channels;
      T* to = out.as<T>() + row * channels;
      for_vectors(channels, [&](int64_t c, auto n) { store(to + c, load(effect + c, n) * load(pooled + c, n), n); });
    }
  });
}

void multi_excite_backward(In grad, In x, In w1, In, In w2, In, In mean, In peak, In peak_position, In hidden,
                           In sigmoids, bool complementary, std::string_view pool, Out grad_x, Out grad_w1, Out grad_b1,
                           Out grad_w2, Out grad_b2) {
  const MapShape shape(x);
  const Gates gates(mean, hidden, sigmoids, complementary);
  const int64_t batch = shape.batch, channels = gates.channels, width = gates.width, size = gates.size;
  for (int64_t p = 0; p < gates.count; ++p) gates.settle(p);
  const float* effects = gates.effects();

  const Scratch grad_effects(gates.count * size), grad_mean(size, 0), grad_peak(pool == "max" ? size : 0, 0);
  visit_floats(x, [&]<class T>(const T* data) {
    if (pool == "none") {
      for (int64_t p = 0; p < gates.count; p += 2) {
        (p + 1 < gates.count ? correlate<2, T> : correlate<1, T>)(shape, data, grad, p, grad_effects);
      }
      return;
    }
    const float* pooled = (pool == "max" ? peak : mean).as<float>();
    float* grad_pooled = pool == "max" ? grad_peak : grad_mean;
    for (int64_t row = 0; row < batch * gates.count; ++row) {
      const int64_t entry = row / gates.count * channels, gate_entry = row % gates.count * size + entry;
      for_vectors(channels, [&](int64_t c, auto n) {
        const Vec upstream = load(grad.as<T>() + row * channels + c, n);
        store(grad_effects + gate_entry + c, upstream * load(pooled + entry + c, n), n);
        store(grad_pooled + entry + c,
              fma(upstream, load(effects + gate_entry + c, n), load(grad_pooled + entry + c, n)), n);
      });
    }
  });

  // `grad_left` is the gradient of what gate p leaves to the next.
  const Scratch grad_left(gates.complementary ? size : 0, 0), grad_hidden(batch * width);
  for (int64_t p = gates.count - 1; p >= 0; --p) {
    float* grad_logits = grad_effects + p * size;  // in place
    const float *sigmoid = gates.sigmoids + p * size, *effect = effects + p * size;
    for_vectors(size, [&](int64_t i, auto n) {
      const Vec m = load(sigmoid + i, n), later = gates.complementary ? load(grad_left + i, n) : Vec{};
      const Vec net = load(grad_logits + i, n) - later;
      if (gates.complementary) store(grad_left + i, fma(net, m, later), n);
      store(grad_logits + i, net * load(effect + i, n) * (1 - m), n);
    });
    const Matrix logit_rows = row_major(grad_logits, batch, channels),
                 hidden_rows = row_major(grad_hidden.get(), batch, width);
    linear_backward(logit_rows, gates.hidden_of(p), p, grad_w2, grad_b2);
    matmul(logit_rows, row_major(w2, channels, width, p).t(), hidden_rows, [&](const Tile& tile) {
      tile.update([&](int64_t image, int64_t j, Vec v, int n) {
        return load(gates.hidden + (p * batch + image) * width + j, n) <= 0 ? Vec{} : v;
      });
    });
    linear_backward(hidden_rows, gates.input_of(p), p, grad_w1, grad_b1);
    matmul(hidden_rows, row_major(w1, width, channels, p).t(), row_major(grad_mean.get(), batch, channels),
           [&](const Tile& tile) {
             tile.update([&](int64_t image, int64_t c, Vec v, int n) {
               const int64_t i = image * channels + c;
               if (!gates.complementary) return v + load(grad_mean + i, n);
               store(grad_left + i, fma(v, load(gates.mean + i, n), load(grad_left + i, n)), n);
               return fma(v, load(gates.left + p * size + i, n), load(grad_mean + i, n));
             });
           });
  }

  for (int64_t i = 0; i < size; ++i) grad_mean[i] /= shape.positions;
  visit_floats(grad_x, [&]<class T>(T*) {
    if (pool == "avg") return spread<T>(shape, grad_mean, grad_x, [](const auto&) { return Vec{}; });
    if (pool == "max") {
      return spread<T>(
          shape, grad_mean, grad_x,
          [=, where = peak_position.as<int32_t>(), value = grad_peak.get()](const auto& site) {
            const int64_t row = site.image * channels;
            return site.per_channel_integer(where + row) == site.positions() ? site.per_channel(value + row) : Vec{};
          });
    }
    spread<T>(shape, grad_mean, grad_x, [=, stack = grad](const auto& site) {
      Vec sum = {};
      for (int64_t p = 0; p < stack.sizes[1]; ++p) {
        const Vec upstream = site.read(stack.as<T>() + p * stack.strides[1], stack.strides[0]);
        sum = fma(upstream, site.per_channel(effects + p * size + site.image * channels), sum);
      }
      return sum;
    });
  });
}

}  // namespace fgvc::FGVC_ISA
