// Runs the CUDA NMS kernel on CPU threads, one block at a time, so that sanitizers can watch it. It tests logic only.
// Usage: emulated_nms BATCH ANCHORS K THRESHOLD SCORE_DTYPE SCORE_BYTES BOX_DTYPE BOX_BYTES < scores,boxes > picks
#include <barrier>
#include <bit>
#include <cmath>
#include <cstdint>
#include <deque>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static

enum class __nv_bfloat16 : uint16_t {};
using __half = _Float16;
float __bfloat162float(__nv_bfloat16 value) { return std::bit_cast<float>(uint32_t(value) << 16); }
float __half2float(__half value) { return float(value); }
uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }

struct Index {
  unsigned x;
};
thread_local Index threadIdx;
Index blockIdx, blockDim;
std::deque<std::barrier<>> barriers;  // the block's, then each warp's

void __syncthreads() { barriers[0].arrive_and_wait(); }

unsigned long long __shfl_xor_sync(unsigned, unsigned long long value, int distance) {
  static unsigned long long slots[1024];
  std::barrier<>& warp = barriers[1 + threadIdx.x / 32];
  slots[threadIdx.x] = value;
  warp.arrive_and_wait();
  value = slots[threadIdx.x ^ distance];
  warp.arrive_and_wait();
  return value;
}

#include "kernels/cuda/anchor_nms.cuh"

int main(int, char** argv) {
  const int batch = std::stoi(argv[1]), anchors = std::stoi(argv[2]), k = std::stoi(argv[3]);
  const float threshold = std::stod(argv[4]);
  std::vector<char> scores(std::stoi(argv[6])), boxes(std::stoi(argv[8]));
  std::cin.read(scores.data(), scores.size()).read(boxes.data(), boxes.size());
  const fgvc::cuda::Elements score_view{scores.data(), fgvc::DType(std::stoi(argv[5]))};
  const fgvc::cuda::Elements box_view{boxes.data(), fgvc::DType(std::stoi(argv[7]))};
  std::vector<uint32_t> workspace(anchors > fgvc::cuda::kSharedAnchors ? batch * anchors : 0);
  std::vector<int64_t> picks(batch * k, -7);

  blockDim.x = fgvc::cuda::nms_threads(anchors);
  for (blockIdx.x = 0; blockIdx.x < unsigned(batch); ++blockIdx.x) {
    barriers.clear();
    barriers.emplace_back(blockDim.x);
    for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) barriers.emplace_back(32);
    std::vector<std::jthread> threads;
    for (unsigned thread = 0; thread < blockDim.x; ++thread) {
      threads.emplace_back([&, thread] {
        threadIdx.x = thread;
        fgvc::cuda::anchor_nms_kernel(score_view, box_view, anchors, k, threshold,
                                      workspace.empty() ? nullptr : workspace.data(), picks.data());
      });
    }
  }
  std::cout.write(reinterpret_cast<const char*>(picks.data()), picks.size() * sizeof(int64_t));
}
