"""How to get the most from torch's own CPU convolution, for the shapes that our kernel leaves to it."""

from typing import Any

import torch
from torch import Tensor

MIN_GROUP_WIDTH = 16  # oneDNN's kernels for narrower groups leave most of each vector empty

# Whether oneDNN can apply a bias and a residual while it writes a convolution's result, by dtype.
CAN_FOLD = (
    {torch.float32: True, torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported()}
    if torch.backends.mkldnn.is_available()
    else {}
)


def widened(weight: Tensor, groups: int) -> tuple[Tensor, int]:
    """The weight and group count of the same convolution, with narrow groups merged into block-diagonal ones."""
    width = weight.shape[1]
    merged = MIN_GROUP_WIDTH // width
    if groups < 2 or width == 1 or merged < 2 or groups % merged or weight.shape[0] % groups:
        return weight, groups
    blocks = weight.unflatten(0, (groups // merged, merged, -1))[:, :, :, None]  # [G', merged, out, 1, in, kh, kw]
    diagonal = torch.eye(merged, dtype=weight.dtype, device=weight.device).view(merged, 1, merged, 1, 1, 1)
    return (blocks * diagonal).flatten(0, 2).flatten(1, 2), groups // merged


def folded(conv: torch.nn.Conv2d, x: Tensor, affine: list[Any], eps: float, residual: Tensor | None) -> Tensor:
    """norm(conv(x)) + residual. Not the ReLU: oneDNN's would turn NaN into 0."""
    bias, gamma, beta, mean, variance = affine
    scale = gamma * torch.rsqrt(variance + eps)
    shift = beta - scale * (mean if bias is None else mean - bias)
    weight, groups = widened((conv.weight * scale[:, None, None, None]).to(x.dtype), conv.groups)
    arguments = (weight, shift.to(x.dtype), conv.padding, conv.stride, conv.dilation, groups)
    if residual is None or residual.shape[2:] == (1, 1):  # torch 2.11 cannot fuse a residual of one position
        out = torch.ops.mkldnn._convolution_pointwise.default(x, *arguments, "none", [], "")
        return out if residual is None else out.add_(residual)
    return torch.ops.mkldnn._convolution_pointwise.binary(x, residual, *arguments, "add", None, None, [], None)
