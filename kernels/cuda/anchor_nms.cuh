// Device code only, so that the tests can also run it on CPU threads. Include cuda_bf16.h and cuda_fp16.h first.
#pragma once

#include "kernels/cuda/anchor_nms.h"

namespace fgvc::cuda {

constexpr int kWarp = 32, kMaxThreads = 1024;

// A thread per anchor as far as a block allows, in whole warps.
inline int nms_threads(int64_t anchors) {
  return anchors < kMaxThreads ? int(anchors + kWarp - 1) / kWarp * kWarp : kMaxThreads;
}

struct Elements {
  const void* data;
  DType dtype;

  __device__ float operator[](int64_t i) const {
    switch (dtype) {
      case DType::float32: return static_cast<const float*>(data)[i];
      case DType::bfloat16: return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[i]);
      case DType::float16: return __half2float(static_cast<const __half*>(data)[i]);
      case DType::uint8: return static_cast<const uint8_t*>(data)[i];
      case DType::int8: return static_cast<const int8_t*>(data)[i];
      case DType::int16: return static_cast<const int16_t*>(data)[i];
      case DType::int32: return float(static_cast<const int32_t*>(data)[i]);
      default: return float(static_cast<const int64_t*>(data)[i]);
    }
  }
};

struct Box {
  float x0, y0, x1, y1;

  __device__ Box(const Elements& boxes, int64_t i)
      : x0(boxes[4 * i]), y0(boxes[4 * i + 1]), x1(boxes[4 * i + 2]), y1(boxes[4 * i + 3]) {}

  __device__ float area() const { return (x1 - x0) * (y1 - y0); }

  // The build turns contraction off, so this rounds exactly as the CPU kernel does.
  __device__ float iou(const Box& other) const {
    const float width = fmaxf(fminf(x1, other.x1) - fmaxf(x0, other.x0), 0.0f);
    const float height = fmaxf(fminf(y1, other.y1) - fmaxf(y0, other.y0), 0.0f);
    const float overlap = width * height;
    return overlap / (area() + other.area() - overlap);
  }
};

// Orders as the scores do. 0 is below every score, and marks a NaN or a dropped box.
__device__ inline uint32_t rank_of(float score) {
  if (score != score) return 0;
  const uint32_t bits = __float_as_uint(score == 0 ? 0.0f : score);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// The rank above the inverted index: the largest is the best score at the lowest index.
using Candidate = unsigned long long;

__device__ inline Candidate warp_max(Candidate own) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const Candidate other = __shfl_xor_sync(0xffffffffu, own, distance);
    own = other > own ? other : own;
  }
  return own;
}

// One block per image. Each round drops what the last pick overlaps and finds the next pick in the same pass.
// A thread touches only its own anchors' ranks, so a round needs one barrier.
__global__ void __launch_bounds__(kMaxThreads) anchor_nms_kernel(Elements scores, Elements boxes, int anchors, int k,
                                                                 float threshold, uint32_t* workspace, int64_t* picks) {
  __shared__ uint32_t shared_ranks[kSharedAnchors];
  __shared__ Candidate leaders[2][kMaxThreads / kWarp];  // rounds alternate, so no write overtakes a read
  const int64_t image = blockIdx.x;
  const int thread = threadIdx.x, threads = blockDim.x, lane = thread % kWarp;
  uint32_t* ranks = workspace ? workspace + image * anchors : shared_ranks;
  picks += image * k;

  int pick = 0;
  for (int round = 0; round < k; ++round) {
    const Box picked(boxes, pick);
    Candidate best = 0;
    for (int i = thread; i < anchors; i += threads) {
      uint32_t rank = round == 0 ? rank_of(scores[image * anchors + i]) : ranks[i];
      if (round > 0 && rank != 0 && (i == pick || picked.iou(Box(boxes, i)) >= threshold)) rank = 0;
      ranks[i] = rank;
      const Candidate candidate = Candidate(rank) << 32 | ~uint32_t(i);
      best = candidate > best ? candidate : best;
    }
    best = warp_max(best);
    if (lane == 0) leaders[round % 2][thread / kWarp] = best;
    __syncthreads();
    best = warp_max(lane < threads / kWarp ? leaders[round % 2][lane] : 0);

    if (best >> 32 == 0) {
      for (int rest = round + thread; rest < k; rest += threads) picks[rest] = -1;
      return;
    }
    pick = int(~uint32_t(best));
    if (thread == 0) picks[round] = pick;
  }
}

}  // namespace fgvc::cuda
