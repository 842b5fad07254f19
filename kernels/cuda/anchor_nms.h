#pragma once

#include "kernels/tensor.h"

namespace fgvc::cuda {

// Up to this many anchors, an image's state fits in shared memory.
constexpr int kSharedAnchors = 8192;

// One launch on `stream`. With more than kSharedAnchors, `workspace` is int32 [B, A]; otherwise it is absent.
void anchor_nms(int device, std::uintptr_t stream, const Tensor& scores, const Tensor& boxes, int64_t k,
                float iou_threshold, const Tensor& workspace, const Tensor& picks);

}  // namespace fgvc::cuda
