#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <stdexcept>
#include <string>

#include "kernels/cuda/anchor_nms.cuh"

namespace fgvc::cuda {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("anchor_nms: ") + cudaGetErrorString(status));
}

}  // namespace

void anchor_nms(int device, std::uintptr_t stream, const Tensor& scores, const Tensor& boxes, int64_t k,
                float iou_threshold, const Tensor& workspace, const Tensor& picks) {
  const int64_t anchors = scores.sizes[1];
  if (anchors > kSharedAnchors && !workspace) throw std::invalid_argument("anchor_nms: needs a workspace");
  // This library has its own copy of the runtime. It shares the device's primary context, and so its streams.
  check(cudaSetDevice(device));
  anchor_nms_kernel<<<unsigned(scores.sizes[0]), nms_threads(anchors), 0, reinterpret_cast<cudaStream_t>(stream)>>>(
      {scores.data, scores.dtype}, {boxes.data, boxes.dtype}, int(anchors), int(k), iou_threshold,
      workspace.as<uint32_t>(), picks.as<int64_t>());
  check(cudaGetLastError());
}

}  // namespace fgvc::cuda
