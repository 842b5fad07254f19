#include "kernels/cpu/matrix.h"

namespace fgvc::FGVC_ISA {
namespace {

constexpr int32_t kDropped = INT32_MIN;

// Integers that order as the scores do, and put NaN below them all.
FGVC_INLINE IntVec rank(Vec scores) {
  const IntVec bits = IntVec(scores + 0.0f);  // the sum turns −0 into 0
  return scores != scores ? IntVec{} + kDropped : bits < 0 ? bits ^ INT32_MAX : bits;
}

// The boxes as four padded float rows: x₀, y₀, x₁, y₁.
Scratch box_columns(const Tensor& boxes, int64_t padded) {
  const int64_t anchors = boxes.sizes[0];
  Scratch columns(4 * padded, 0);
  const auto convert = [&](const auto* from) {
    float* __restrict to = columns;
    for (int64_t i = 0; i < anchors; ++i) {
      for (int side = 0; side < 4; ++side) to[side * padded + i] = float(from[4 * i + side]);
    }
  };
  switch (boxes.dtype) {
    case DType::uint8: convert(boxes.as<uint8_t>()); break;
    case DType::int8: convert(boxes.as<int8_t>()); break;
    case DType::int16: convert(boxes.as<int16_t>()); break;
    case DType::int32: convert(boxes.as<int32_t>()); break;
    case DType::int64: convert(boxes.as<int64_t>()); break;
    case DType::float32: convert(boxes.as<float>()); break;
    default: convert(read_all(boxes).get());
  }
  return columns;
}

// The best rank seen by each lane, and where.
struct Leaders {
  IntVec ranks = IntVec{} + kDropped, indices = {};

  FGVC_INLINE void see(IntVec others, IntVec at) {
    indices = others > ranks ? at : indices;
    ranks = others > ranks ? others : ranks;
  }

  FGVC_INLINE int32_t best() const {
    const int32_t top = lane_max(ranks);
    return top == kDropped ? -1 : lane_min(ranks == top ? indices : IntVec{} + INT32_MAX);
  }
};

// No sort: each round drops what the last pick overlaps and finds the next pick in the same pass.
template <class T>
void pick_boxes(const T* scores, const float* columns, int64_t anchors, int64_t k, float threshold, int32_t* ranks,
                int64_t* picks) {
  const int64_t padded = round_up(anchors, kLanes);
  const float *x0 = columns, *y0 = x0 + padded, *x1 = y0 + padded, *y1 = x1 + padded;
  Leaders leaders;
  for_vectors(anchors, [&](int64_t i, auto n) FGVC_INLINE_LAMBDA {
    const IntVec current = first_lanes(n) ? rank(load(scores + i, n)) : IntVec{} + kDropped;
    store_bits(ranks + i, BitVec(current));
    leaders.see(current, lane_indices() + int32_t(i));
  });

  for (int64_t round = 0; round < k; ++round) {
    const int32_t pick = picks[round] = leaders.best();
    if (pick < 0) return void(std::fill(picks + round, picks + k, -1));
    if (round + 1 == k) return;
    ranks[pick] = kDropped;
    const Vec left = splat(x0[pick]), top = splat(y0[pick]), right = splat(x1[pick]), bottom = splat(y1[pick]);
    const Vec area = (right - left) * (bottom - top);
    leaders = {};
    IntVec at = lane_indices();
    for (int64_t i = 0; i < anchors; i += kLanes, at += kLanes) {
      const Vec a = load(x0 + i), b = load(y0 + i), c = load(x1 + i), d = load(y1 + i);
      const Vec overlap = max(Vec{}, min(right, c) - max(left, a)) * max(Vec{}, min(bottom, d) - max(top, b));
      const Vec iou = overlap / (area + (c - a) * (d - b) - overlap);
      const IntVec current = iou >= threshold ? IntVec{} + kDropped : IntVec(load_bits(ranks + i));
      store_bits(ranks + i, BitVec(current));
      leaders.see(current, at);
    }
  }
}

}  // namespace

void anchor_nms_forward(In scores, In boxes, int64_t k, float iou_threshold, Out picks) {
  const int64_t anchors = scores.sizes[1], padded = round_up(anchors, kLanes);
  const Scratch columns = box_columns(boxes, padded);
  visit_floats(scores, [&](const auto* data) {
    parallel_for(scores.sizes[0], anchors * std::min(k, anchors), [&](int64_t begin, int64_t end) {
      const Scratch ranks(padded);
      for (int64_t image = begin; image < end; ++image) {
        pick_boxes(data + image * anchors, columns, anchors, k, iou_threshold, reinterpret_cast<int32_t*>(ranks.get()),
                   picks.as<int64_t>() + image * k);
      }
    });
  });
}

}  // namespace fgvc::FGVC_ISA
