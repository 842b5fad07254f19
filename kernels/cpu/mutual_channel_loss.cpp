#include <string>

#include "kernels/cpu/groups.h"
#include "kernels/cpu/softmax.h"

namespace fgvc::FGVC_ISA {
namespace {

Scratch mask_or_ones(const Tensor& mask, int64_t channels) { return mask ? read_all(mask) : Scratch(channels, 1); }

// One class's channels in one image, as rows of `positions` floats.
struct Group {
  float* planes;
  int64_t size, positions, stride;

  // The class's logit: the mean of the maximum over the masked channels.
  float masked_logit(const float* mask, float* winners) const {
    Vec sum = {};
    for (int64_t s = 0; s < positions; s += kLanes) {
      Winner winner{load(planes + s) * mask[0]};
      for (int member = 1; member < size; ++member)
        winner.challenge(load(planes + member * stride + s) * mask[member], member);
      store(winners + s, winner.member);
      sum += winner.value;  // the padding is still 0
    }
    return lane_sum(sum) / positions;
  }

  // h, the sum of the maximum over the channels' softmaxes, and each channel's share in it. Overwrites the planes.
  float coverage(float* winners, float* peaks, float* log_sums, float* shares) const {
    for (int member = 0; member < size; ++member) pad_for_softmax(planes + member * stride, positions);
    for (int member = 0; member < size; ++member) peaks[member] = row_max(planes + member * stride, positions);
    for (int member = 0; member < size; ++member)
      log_sums[member] = log_sum_below(peaks[member], planes + member * stride, positions);
    // The logarithms have the same winner, which leaves one exponential per position.
    float* maxima = planes;
    for (int64_t s = 0; s < positions; s += kLanes) {
      Winner winner{load(planes + s) - peaks[0] - log_sums[0]};
      for (int member = 1; member < size; ++member) {
        winner.challenge(load(planes + member * stride + s) - peaks[member] - log_sums[member], member);
      }
      store(winners + s, winner.member);
      store(maxima + s, exp(winner.value));
    }
    float total = 0;
    for (int member = 0; member < size; ++member) {
      Vec share = {};
      for (int64_t s = 0; s < positions; s += kLanes)
        share += load(winners + s) == float(member) ? load(maxima + s) : Vec{};
      total += shares[member] = lane_sum(share);
    }
    return total;
  }
};

// Returns one image's cross-entropy, and replaces its logits by `weight` times their gradient.
float cross_entropy(float* logits, int64_t classes, int64_t target, float weight, float* padded) {
  read_block(row_major(logits, 1, classes), padded, 0);
  pad_for_softmax(padded, classes);
  const float peak = row_max(padded, classes);
  const float log_sum = log_sum_below(peak, padded, classes);
  for_vectors(classes,
              [&](int64_t k, int count) { store(logits + k, weight * exp(load(padded + k) - peak - log_sum), count); });
  logits[target] -= weight;
  return peak - padded[target] + log_sum;
}

}  // namespace

void mutual_channel_loss_forward(In x, In target, In mask, int64_t classes, Out discriminality, Out diversity,
                                 Out masked_winners, Out softmax_winners, Out log_norms, Out shares, Out grad_logits) {
  const MapShape shape(x);
  const int64_t* targets = target.as<int64_t>();
  for (int64_t image = 0; image < shape.batch; ++image) {
    if (targets[image] < 0 || targets[image] >= classes) {
      throw std::runtime_error("target " + std::to_string(targets[image]) + " is out of bounds for " +
                               std::to_string(classes) + " classes");
    }
  }
  const Groups groups(shape.channels, classes);
  const Scratch weights = mask_or_ones(mask, shape.channels), shortfalls(shape.batch * classes);
  float* logits = grad_logits.as<float>();

  for_group_blocks(x, groups, shape.positions, [&](const GroupBlock& block) {
    for (int64_t i = 0; i < block.groups; ++i) {
      const int64_t k = block.first_group + i, channel = groups.start(k),
                    entry = block.image * shape.channels + channel;
      const Group group{block.planes + (channel - groups.start(block.first_group)) * block.stride, groups.size(k),
                        shape.positions, block.stride};
      logits[block.image * classes + k] = group.masked_logit(weights + channel, block.results[0] + i * block.stride);
      float* peaks = log_norms.as<float>() + entry + block.image * shape.channels;
      const float coverage = group.coverage(block.results[1] + i * block.stride, peaks, peaks + shape.channels,
                                            shares.as<float>() + entry);
      shortfalls[block.image * classes + k] = 1 - coverage / group.size;
    }
    block.write(0, shape, masked_winners);
    block.write(1, shape, softmax_winners);
  });

  const Scratch padded(round_up(classes, kLanes));
  double entropy = 0, shortfall = 0;
  for (int64_t image = 0; image < shape.batch; ++image) {
    entropy += cross_entropy(logits + image * classes, classes, targets[image], 1.0f / shape.batch, padded);
    for (int64_t k = 0; k < classes; ++k) shortfall += shortfalls[image * classes + k];
  }
  *discriminality.as<float>() = float(entropy / shape.batch);
  *diversity.as<float>() = float(shortfall / (shape.batch * classes));
}

void mutual_channel_loss_backward(In grad_discriminality, In grad_diversity, In x, In mask, In masked_winners,
                                  In softmax_winners, In log_norms, In shares, In grad_logits, Out grad_x) {
  const MapShape shape(x);
  const Groups groups(shape.channels, grad_logits.sizes[1]);
  const Membership membership(shape, groups);
  const int64_t channels = shape.channels, size = shape.size();

  // What a channel receives at a position where it wins the masked maximum, and the gradient of its group's h.
  const Scratch weights = mask_or_ones(mask, channels), win_grads(shape.batch * channels), coverage_grads(channels);
  const int32_t* group_of = membership.view.group_of;
  for (int64_t c = 0; c < channels; ++c) {
    weights[c] *= *grad_discriminality.as<float>() / shape.positions;
    coverage_grads[c] = -*grad_diversity.as<float>() / (shape.batch * groups.count * groups.size(group_of[c]));
  }
  for (int64_t image = 0; image < shape.batch; ++image) {
    const float* row = grad_logits.as<float>() + image * groups.count;
    for (int64_t c = 0; c < channels; ++c) win_grads[image * channels + c] = weights[c] * row[group_of[c]];
  }

  visit_floats(grad_x, [&]<class T>(T* out) {
    visit_indices(masked_winners, [&]<class Index>(const Index* masked_winner) {
      sweep<false>(shape, grad_x,
                   [=, in = x.as<T>(), softmax_winner = softmax_winners.as<Index>(), lookup = membership.view,
                    log_norm = log_norms.as<float>(), share = shares.as<float>(), win_grad = win_grads.get(),
                    coverage_grad = coverage_grads.get()](const auto& site) {
                     const int64_t row = site.image * channels;
                     const Vec softmax = exp(site.read(in, size) - site.per_channel(log_norm + 2 * row) -
                                             site.per_channel(log_norm + 2 * row + channels));
                     const Vec slope =
                         (lookup.wins(softmax_winner, site) ? splat(1) : Vec{}) - site.per_channel(share + row);
                     const Vec won = lookup.wins(masked_winner, site) ? site.per_channel(win_grad + row) : Vec{};
                     site.write(out, size, fma(softmax * slope, site.per_channel(coverage_grad), won));
                   });
    });
  });
}

}  // namespace fgvc::FGVC_ISA
