// The softmax of a float row that is readable up to a whole number of vectors.
#pragma once

#include <cmath>

#include "kernels/cpu/load_store.h"

namespace fgvc::FGVC_ISA {

// Sets the lanes between the row's end and the next whole vector to −∞, where they add nothing to a softmax.
FGVC_INLINE void pad_for_softmax(float* row, int64_t length) {
  if (const int count = length % kLanes) {
    float* last = row + length - count;
    store(last, first_lanes(count) ? load(last) : splat(-kInfinity));
  }
}

// Of a padded row. A NaN is skipped here, and comes back through the sum of exponentials.
FGVC_INLINE float row_max(const float* row, int64_t length) {
  Vec even = splat(-kInfinity), odd = even;
  int64_t i = 0;
  for (; i + kLanes < length; i += 2 * kLanes) even = max(load(row + i), even), odd = max(load(row + i + kLanes), odd);
  if (i < length) even = max(load(row + i), even);
  return lane_max(max(even, odd));
}

// Of a padded row. Its log-softmax is (row − peak) − this; added to a large peak, the logarithm would round away.
FGVC_INLINE float log_sum_below(float peak, const float* row, int64_t length) {
  Vec sum = {};
  for (int64_t i = 0; i < length; i += kLanes) sum += exp(load(row + i) - peak);
  return std::log(lane_sum(sum));
}

struct Exponentials {
  float peak, total;
};

// Pads the row, and writes exp(scale · (row − peak)) to `terms`, which may be the row itself.
template <class T>
FGVC_INLINE Exponentials exponentiate(float* row, int64_t length, float scale, T* terms) {
  pad_for_softmax(row, length);
  const float peak = row_max(row, length);
  Vec total = {};
  for (int64_t i = 0; i < length; i += kLanes) {
    const Vec term = exp((load(row + i) - peak) * scale);
    store(terms + i, term);
    total += term;
  }
  return {peak, lane_sum(total)};
}

}  // namespace fgvc::FGVC_ISA
