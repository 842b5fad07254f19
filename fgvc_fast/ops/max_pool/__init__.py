"""The max pooling of ResNet's stem. On a CPU it keeps each winner in one byte, where torch keeps eight."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_fast.ops._backend import takes_reference
from fgvc_fast.ops._layout import dense, empty_channels_last, is_channels_last
from fgvc_fast.ops._registration import Context, differentiate, fused_op, save_tensors, saved_tensors


def max_pool(x: Tensor) -> Tensor:
    """The maxima of 3×3 windows of [B, C, H, W], at a stride of 2 and a padding of 1."""
    if not x.is_cpu or not is_channels_last(x) or takes_reference("max_pool", x):
        return F.max_pool2d(x, 3, 2, 1)
    return max_pool_forward(dense(x))[0]


@fused_op(toolkit=None)
def max_pool_forward(x: Tensor) -> tuple[Tensor, Tensor]:
    out = empty_channels_last(x, (*x.shape[:2], (x.shape[2] + 1) // 2, (x.shape[3] + 1) // 2))
    return out, torch.empty_like(out, dtype=torch.uint8)


@fused_op(toolkit=None)
def max_pool_backward(grad: Tensor, winners: Tensor, height: int, width: int) -> Tensor:
    return empty_channels_last(grad, (*grad.shape[:2], height, width))


def _save(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.size = inputs[0].shape[2:]
    save_tensors(ctx, output[1])


def _backward(ctx: Context, grad: Tensor) -> Tensor:
    return max_pool_backward(dense(grad, channels_last=True), *saved_tensors(ctx), *ctx.size)


differentiate(max_pool_forward, _save, _backward)
