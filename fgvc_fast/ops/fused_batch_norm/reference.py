from collections.abc import Callable

import torch
from torch import Tensor

from fgvc_fast.ops._precision import widen


def fused_batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    eps: float,
    gate: Callable[[Tensor], Tensor] | None,
    relu: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, with the mean and unbiased variance: those given, or else the batch's."""
    maps = widen(x, weight, bias)
    if mean is None or variance is None:
        mean = maps.mean((0, 2, 3))
        variance = (maps - mean[:, None, None]).square().mean((0, 2, 3))
        count = x.numel() // x.shape[1]
        unbiased = variance * (count / (count - 1))
    else:
        unbiased = variance
    scale = weight * torch.rsqrt(widen(variance, maps) + eps)
    out = (maps - mean[:, None, None]) * scale[:, None, None] + bias[:, None, None]
    if gate is not None:
        out = out * gate(out.mean((2, 3)))[:, :, None, None]
    if residual is not None:
        out = out + residual
    return (out.relu() if relu else out).to(x.dtype), mean, unbiased
