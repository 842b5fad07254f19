"""Fused operators. Each has a plain-PyTorch reference and a C++ kernel for the CPU, and most one for NVIDIA GPUs."""

from fgvc_fast.ops._backend import build_info, describe_backends, use_backend
from fgvc_fast.ops.anchor_nms import anchor_nms
from fgvc_fast.ops.attention_rollout import attention_rollout
from fgvc_fast.ops.bilinear_pool import bilinear_pool
from fgvc_fast.ops.conv2d import conv2d
from fgvc_fast.ops.crop_normalize import crop_normalize
from fgvc_fast.ops.crop_regions import crop_regions
from fgvc_fast.ops.cross_channel_max_pool import cross_channel_max_pool, group_sizes
from fgvc_fast.ops.fused_batch_norm import fused_batch_norm
from fgvc_fast.ops.multi_excite import multi_excite
from fgvc_fast.ops.mutual_channel_loss import mutual_channel_loss
from fgvc_fast.ops.npair_loss import npair_loss
from fgvc_fast.ops.pairwise_distances import pairwise_distances
from fgvc_fast.ops.self_attention import self_attention

__all__ = [
    "anchor_nms",
    "attention_rollout",
    "bilinear_pool",
    "build_info",
    "conv2d",
    "crop_normalize",
    "crop_regions",
    "cross_channel_max_pool",
    "describe_backends",
    "fused_batch_norm",
    "group_sizes",
    "multi_excite",
    "mutual_channel_loss",
    "npair_loss",
    "pairwise_distances",
    "self_attention",
    "use_backend",
]
