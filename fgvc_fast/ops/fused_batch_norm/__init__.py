"""BatchNorm, a channel gate, a residual and ReLU in two passes each way.

The gate is the caller's own function, so autograd must run between the two backward passes. Each direction is therefore
two ops: `squeeze` and `scale` forward, `reduce` and `spread` backward. Two links, single zeros expanded to a shape,
lead from `squeeze` to `scale`, and what `reduce` finds travels back to `spread` as their gradients.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fgvc_fast.ops._backend import takes_reference
from fgvc_fast.ops._checks import check_fraction, check_maps, check_tensor
from fgvc_fast.ops._layout import dense, is_channels_last
from fgvc_fast.ops._registration import Context, differentiate, empty_float, fused_op, save_tensors, saved_tensors
from fgvc_fast.ops.fused_batch_norm import reference


def fused_batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None = None,
    *,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    gate: Callable[[Tensor], Tensor] | None = None,
    relu: bool = False,
) -> Tensor:
    """ReLU(gate(the spatial mean of n) ⊙ n + residual), where n is BatchNorm(x).

    Args:
        x: [B, C, H, W].
        weight, bias: [C].
        residual: in the shape of `x`.
        running_mean, running_var: [C]. Training moves them towards the batch's by `momentum`, in place.
        training: normalise by the batch's statistics, not the running ones.
        gate: any differentiable function, such as ECA's or SE's, from float32 channel means [B, C] to factors [B, C].
        relu: without it, the result is the sum.

    Returns:
        A tensor like `x`.
    """
    check_maps("x", x)
    batch, channels, height, width = x.shape
    check_tensor("weight", weight, (channels,), beside=x)
    check_tensor("bias", bias, (channels,), beside=x)
    if residual is not None:
        check_tensor("residual", residual, (batch, channels, height, width), beside=x)
    running: tuple[Any, ...] = (running_mean, running_var)
    tracked = not training or running_mean is not None or running_var is not None
    if tracked:
        check_tensor("running_mean", running[0], (channels,), beside=x)
        check_tensor("running_var", running[1], (channels,), beside=x)
    check_fraction("momentum", momentum)
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, got {eps}")
    if training and batch * height * width == 1:
        raise ValueError(f"training needs more than one value per channel, got x of shape {list(x.shape)}")

    given = () if training else tuple(each.detach().contiguous() for each in running)
    mean, variance = given or (None, None)
    if takes_reference("fused_batch_norm", x, weight, bias, *given):
        out, *moments = reference.fused_batch_norm(x, weight, bias, residual, mean, variance, eps, gate, relu)
    else:
        x = dense(x)
        rectified = relu and residual is None
        means, maps_link, sums_link, _, statistics = fused_batch_norm_squeeze(
            x, weight.contiguous(), bias.contiguous(), mean, variance, eps, gate is not None, rectified
        )
        factors = None
        if gate is not None:
            check_tensor("the gate's result", factors := gate(means), (batch, channels), beside=x)
            factors = factors.float().contiguous()
        if residual is not None:
            residual = dense(residual.to(x.dtype), is_channels_last(x))
        out = fused_batch_norm_scale(maps_link, sums_link, factors, residual, x.detach(), statistics, relu)
        moments = [statistics[0], statistics[1]]
    if training and tracked and batch:
        for held, found in zip(running, moments, strict=True):
            held.lerp_(found.detach().to(held.dtype), momentum)
    return out


@fused_op()
def fused_batch_norm_squeeze(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    gated: bool,
    rectified: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`rectified` says that the ReLU's mask follows from `x` alone, so the backward passes recompute it."""
    batch, channels = x.shape[:2]
    means = empty_float(x, batch if gated else 0, channels)  # of the normalised map
    maps_link = x.new_empty_strided(x.shape, (0, 0, 0, 0))
    sums_link = means.new_empty_strided((3, batch, channels), (0, 0, 0))
    offsets = torch.empty_like(means)  # each image's mean less the batch's
    statistics = empty_float(x, 5, channels)  # mean, unbiased variance, 1/std, weight/std, bias
    return means, maps_link, sums_link, offsets, statistics


@fused_op()
def fused_batch_norm_scale(
    maps_link: Tensor,
    sums_link: Tensor,
    gate: Tensor | None,
    residual: Tensor | None,
    x: Tensor,
    statistics: Tensor,
    relu: bool,
) -> Tensor:
    return torch.empty_like(x)


@fused_op()
def fused_batch_norm_reduce(
    grad: Tensor, x: Tensor, out: Tensor | None, gate: Tensor | None, statistics: Tensor, rectified: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """For g, the gradient before the ReLU: each image's Σg, Σg·(x − mean) and gate; the gate's gradient; and g."""
    batch, channels = x.shape[:2]
    grad_gate = empty_float(x, 0 if gate is None else batch, channels)
    masked = x.new_empty(0) if out is None else torch.empty_like(x)
    return empty_float(x, 3, batch, channels), grad_gate, masked


@fused_op()
def fused_batch_norm_spread(
    grad: Tensor,
    sums: Tensor,
    grad_means: Tensor | None,
    x: Tensor,
    offsets: Tensor,
    statistics: Tensor,
    training: bool,
    rectified: bool,
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and those of the weight and bias as [2, C]."""
    return torch.empty_like(x), empty_float(x, 2, x.shape[1])


def _save_squeeze(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.training, ctx.gated, ctx.rectified = inputs[3] is None, *inputs[6:]
    save_tensors(ctx, inputs[0], *output[3:])


def _squeeze_backward(
    ctx: Context, grad_means: Tensor | None, grad: Tensor | None, sums: Tensor | None
) -> tuple[Tensor | None, ...]:
    x, offsets, statistics = saved_tensors(ctx)
    # The links have no gradient if only the gate's own output was used.
    grad = torch.zeros_like(x) if grad is None else dense(grad, is_channels_last(x))
    sums = statistics.new_zeros(3, *x.shape[:2]) if sums is None else sums.contiguous()
    grad_means = grad_means.contiguous() if ctx.gated and grad_means is not None else None
    grad_x, grad_affine = fused_batch_norm_spread(
        grad, sums, grad_means, x, offsets, statistics, ctx.training, ctx.rectified
    )
    return grad_x, grad_affine[0], grad_affine[1], None, None, None, None, None


def _save_scale(ctx: Context, inputs: tuple[Any, ...], out: Tensor) -> None:
    _, _, gate, residual, x, statistics, relu = inputs
    ctx.adds, ctx.rectified = residual is not None, relu and residual is None
    save_tensors(ctx, x, out if relu and ctx.adds else None, gate, statistics)


def _scale_backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, out, gate, statistics = saved_tensors(ctx)
    grad = dense(grad, is_channels_last(x))
    sums, grad_gate, masked = fused_batch_norm_reduce(grad, x, out, gate, statistics, ctx.rectified)
    grad = grad if out is None else masked
    return grad, sums, None if gate is None else grad_gate, grad if ctx.adds else None, None, None, None


differentiate(fused_batch_norm_squeeze, _save_squeeze, _squeeze_backward, results=3)
differentiate(fused_batch_norm_scale, _save_scale, _scale_backward)
