// The CPU kernels. Each takes its op's arguments, then the outputs to fill; fgvc_fast/ops/<op>/__init__.py checks the
// former, allocates the latter and gives their shapes. The sources are compiled once per instruction set, each time
// into the namespace that FGVC_ISA names.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/tensor.h"

namespace fgvc {

using In = const Tensor&;
using Out = const Tensor&;

// KERNEL(name, parameters) for every kernel.
#define FGVC_CPU_KERNELS(KERNEL)                                                                                       \
  KERNEL(adjust_blend, (Out images, In chosen, In factors, bool with_mean))                                            \
  KERNEL(adjust_blur, (Out images, In chosen, In near, In far))                                                        \
  KERNEL(adjust_levels, (Out images, In chosen, bool equalize))                                                        \
  KERNEL(adjust_look_up, (Out images, In chosen, In tables))                                                           \
  KERNEL(adjust_noise, (Out images, In chosen, In starts, In sequence))                                                \
  KERNEL(adjust_sharpness, (Out images, In chosen, In factors))                                                        \
  KERNEL(adjust_warp, (Out images, In chosen, In matrices, bool bilinear))                                             \
  KERNEL(anchor_nms_forward, (In scores, In boxes, int64_t k, float iou_threshold, Out picks))                         \
  KERNEL(attention_rollout_forward, (const std::vector<Tensor>& queries, const std::vector<Tensor>& keys,              \
                                     const std::vector<int64_t>& rows, float residual, Out out))                       \
  KERNEL(bilinear_pool_forward, (In x, In y, float eps, Out out, Out squared_norms))                                   \
  KERNEL(bilinear_pool_backward,                                                                                       \
         (In grad, In x, In y, In out, In squared_norms, bool needs_x, bool needs_y, Out grad_x, Out grad_y))          \
  KERNEL(conv2d_forward, (In x, In weight, In bias, int64_t stride, int64_t padding, int64_t dilation, Out out))       \
  KERNEL(conv2d_folded, (In x, In weight, In bias, In gamma, In beta, In mean, In variance, float eps, In residual,    \
                         int64_t stride, int64_t padding, int64_t dilation, bool relu, Out out))                       \
  KERNEL(conv2d_input_gradient,                                                                                        \
         (In grad, In x, In weight, int64_t stride, int64_t padding, int64_t dilation, Out grad_x))                    \
  KERNEL(conv2d_weight_gradient,                                                                                       \
         (In grad, In x, In weight, int64_t stride, int64_t padding, int64_t dilation, Out grad_weight))               \
  KERNEL(crop_normalize_forward, (In pixels, In windows, int64_t size, const std::vector<float>& mean,                 \
                                  const std::vector<float>& scale, DType dtype, Out squares))                          \
  KERNEL(crop_regions_forward, (In images, In boxes, int64_t size, Out crops))                                         \
  KERNEL(crop_regions_backward,                                                                                        \
         (In grad, In boxes, int64_t height, int64_t width, bool channels_last, Out grad_images))                      \
  KERNEL(cross_channel_max_pool_forward, (In x, int64_t groups, Out out, Out winners))                                 \
  KERNEL(cross_channel_max_pool_backward, (In grad, In winners, int64_t channels, bool channels_last, Out grad_x))     \
  KERNEL(fused_batch_norm_squeeze,                                                                                     \
         (In x, In weight, In bias, In running_mean, In running_var, float eps, bool gated, bool rectified, Out means, \
          Out maps_link, Out sums_link, Out offsets, Out statistics))                                                  \
  KERNEL(fused_batch_norm_scale,                                                                                       \
         (In maps_link, In sums_link, In gate, In residual, In x, In statistics, bool relu, Out out))                  \
  KERNEL(fused_batch_norm_reduce,                                                                                      \
         (In grad, In x, In out, In gate, In statistics, bool rectified, Out sums, Out grad_gate, Out masked))         \
  KERNEL(fused_batch_norm_spread, (In grad, In sums, In grad_means, In x, In offsets, In statistics, bool training,    \
                                   bool rectified, Out grad_x, Out grad_affine))                                       \
  KERNEL(max_pool_forward, (In x, Out out, Out winners))                                                               \
  KERNEL(max_pool_backward, (In grad, In winners, int64_t height, int64_t width, Out grad_x))                          \
  KERNEL(multi_excite_forward, (In x, In w1, In b1, In w2, In b2, bool complementary, std::string_view pool, Out out,  \
                                Out mean, Out peak, Out peak_position, Out hidden, Out sigmoids))                      \
  KERNEL(multi_excite_backward,                                                                                        \
         (In grad, In x, In w1, In b1, In w2, In b2, In mean, In peak, In peak_position, In hidden, In sigmoids,       \
          bool complementary, std::string_view pool, Out grad_x, Out grad_w1, Out grad_b1, Out grad_w2, Out grad_b2))  \
  KERNEL(mutual_channel_loss_forward,                                                                                  \
         (In x, In target, In mask, int64_t classes, Out discriminality, Out diversity, Out masked_winners,            \
          Out softmax_winners, Out log_norms, Out shares, Out grad_logits))                                            \
  KERNEL(mutual_channel_loss_backward, (In grad_discriminality, In grad_diversity, In x, In mask, In masked_winners,   \
                                        In softmax_winners, In log_norms, In shares, In grad_logits, Out grad_x))      \
  KERNEL(npair_loss_forward, (In features, In labels, std::string_view metric, bool include_self, Out loss,            \
                              Out grad_distances, Out distances, Out squared_norms))                                   \
  KERNEL(pairwise_distances_forward, (In x, In y, std::string_view metric, Out distances, Out squared_norms))          \
  KERNEL(pairwise_distances_backward, (In grad, In scale, In x, In y, In distances, In squared_norms,                  \
                                       std::string_view metric, bool needs_x, bool needs_y, Out grad_x, Out grad_y))   \
  KERNEL(self_attention_forward, (In queries, In keys, In values, Out out, Out log_norms))                             \
  KERNEL(self_attention_backward, (In grad, In queries, In keys, In values, In out, In log_norms, Out grad_queries,    \
                                   Out grad_keys, Out grad_values))

struct CpuKernels {
#define FGVC_MEMBER(name, parameters) void(*name) parameters;
  FGVC_CPU_KERNELS(FGVC_MEMBER)
#undef FGVC_MEMBER
};

// How many threads a kernel called from this thread may use.
inline thread_local int thread_limit = 1;

#ifdef FGVC_ISA
namespace FGVC_ISA {
#define FGVC_DECLARE(name, parameters) void name parameters;
FGVC_CPU_KERNELS(FGVC_DECLARE)
#undef FGVC_DECLARE
}  // namespace FGVC_ISA
#endif

}  // namespace fgvc
