#include <cmath>
#include <numeric>

#include "kernels/cpu/matrix.h"

namespace fgvc::FGVC_ISA {
namespace {

// How a feature relates to the anchor: near shares its class and branch, middle one of them, far neither.
// Near features are positives against middle and far ones; middle features are positives against far ones.
constexpr int kFar = 0, kMiddle = 1, kNear = 2, kIgnored = 3;

// Returns one anchor's loss, and writes `weight` times its gradient with respect to the distances.
// `relations` and `scratch` are padded to whole vectors.
float anchor_loss(const float* distances, const int32_t* relations, int64_t count, float weight, float* scratch,
                  float* grad) {
  const auto relation = [=](int64_t j) { return IntVec(load_bits(relations + j)); };
  const Vec none = splat(-kInfinity);

  Vec peaks = none, far_peaks = none;
  for_vectors(count, [&](int64_t j, auto n) {
    const Vec similarity = -load(distances + j, n);
    peaks = max(relation(j) <= kMiddle ? similarity : none, peaks);
    far_peaks = max(relation(j) == kFar ? similarity : none, far_peaks);
  });
  const float peak = lane_max(peaks), far_peak = lane_max(far_peaks);

  // One exponential per negative serves both sets: a far one's differs between them by `far_scale`.
  Vec middle_sums = {}, far_sums = {};
  for_vectors(count, [&](int64_t j, auto n) {
    const IntVec far = relation(j) == kFar;
    const Vec shifted = -load(distances + j, n) - (far ? splat(far_peak) : splat(peak));
    const Vec term = relation(j) <= kMiddle ? exp(shifted) : Vec{};
    store(scratch + j, term);
    middle_sums += far ? Vec{} : term;
    far_sums += far ? term : Vec{};
  });
  const float far_sum = lane_sum(far_sums), far_scale = far_sum == 0 ? 0 : std::exp(far_peak - peak);
  const float sum = lane_sum(middle_sums) + far_scale * far_sum;
  const float log_sum = std::log(sum), log_far_sum = std::log(far_sum);

  Vec losses = {}, near_pulls = {}, middle_pulls = {};
  for_vectors(count, [&](int64_t j, auto n) {
    const IntVec near = relation(j) == kNear, middle = relation(j) == kMiddle;
    const Vec distance = load(distances + j, n);
    const Vec margin = near ? peak + distance + log_sum : middle ? far_peak + distance + log_far_sum : none;
    const Vec decay = exp(-abs(margin)), pull = (margin < 0 ? decay : splat(1)) / (1 + decay);
    losses += max(Vec{}, margin) + log1p_unit(decay);  // softplus, whose slope is `pull`
    near_pulls += near ? pull : Vec{};
    middle_pulls += middle ? pull : Vec{};
    store(grad + j, pull, n);
  });

  const float middle_push = sum == 0 ? 0 : lane_sum(near_pulls) / sum;
  const float far_push = far_sum == 0 ? 0 : middle_push * far_scale + lane_sum(middle_pulls) / far_sum;
  for_vectors(count, [&](int64_t j, auto n) {
    const Vec push = relation(j) == kFar ? splat(far_push) : splat(middle_push);
    store(grad + j, weight * (load(grad + j, n) - push * load(scratch + j)), n);
  });
  return lane_sum(losses);
}

}  // namespace

void npair_loss_forward(In features, In labels, std::string_view metric, bool include_self, Out loss,
                        Out grad_distances, Out distances, Out squared_norms) {
  pairwise_distances_forward(features, Tensor{}, metric, distances, squared_norms);

  const int64_t branches = features.sizes[1], count = features.sizes[0] * branches, padded = round_up(count, kLanes);
  std::vector<int64_t> label_of(count);
  std::vector<int32_t> branch_of(count);
  for (int64_t j = 0; j < count; ++j) label_of[j] = labels.as<int64_t>()[j / branches], branch_of[j] = j % branches;

  std::vector<float> losses(count);
  parallel_for(count, 8 * count, [&](int64_t begin, int64_t end) {
    const Scratch scratch(padded);
    std::vector<int32_t> relations(padded, kIgnored);
    for (int64_t anchor = begin; anchor < end; ++anchor) {
      const int64_t label = label_of[anchor];
      const int32_t branch = branch_of[anchor];
      for (int64_t j = 0; j < count; ++j) relations[j] = (label_of[j] == label) + (branch_of[j] == branch);
      if (!include_self) relations[anchor] = kIgnored;
      losses[anchor] = anchor_loss(distances.as<float>() + anchor * count, relations.data(), count, 1.0f / count,
                                   scratch, grad_distances.as<float>() + anchor * count);
    }
  });
  *loss.as<float>() = float(std::accumulate(losses.begin(), losses.end(), 0.0) / count);
}

}  // namespace fgvc::FGVC_ISA
