"""The C++ convolution as custom ops. Maps and weights are channels-last, and channel counts are multiples of 32."""

from typing import Any

import torch
from torch import Tensor

from fgvc_fast.ops._backend import is_transformed
from fgvc_fast.ops._layout import dense, empty_channels_last
from fgvc_fast.ops._registration import Context, differentiate, fused_op, save_tensors, saved_tensors


def result_shape(x: Tensor, weight: Tensor, stride: int, padding: int, dilation: int) -> tuple[int, ...]:
    def length(axis: int) -> int:
        return (x.shape[axis] + 2 * padding - dilation * (weight.shape[axis] - 1) - 1) // stride + 1

    return x.shape[0], weight.shape[0], length(2), length(3)


@fused_op(toolkit=None)
def conv2d_forward(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int) -> Tensor:
    return empty_channels_last(x, result_shape(x, weight, stride, padding, dilation))


@fused_op(toolkit=None)
def conv2d_folded(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    variance: Tensor,
    eps: float,
    residual: Tensor | None,
    stride: int,
    padding: int,
    dilation: int,
    relu: bool,
) -> Tensor:
    return empty_channels_last(x, result_shape(x, weight, stride, padding, dilation))


@fused_op(toolkit=None)
def conv2d_input_gradient(grad: Tensor, x: Tensor, weight: Tensor, stride: int, padding: int, dilation: int) -> Tensor:
    return empty_channels_last(x, x.shape)


@fused_op(toolkit=None)
def conv2d_weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, stride: int, padding: int, dilation: int) -> Tensor:
    return empty_channels_last(weight, weight.shape, torch.float32)


def _save(ctx: Context, inputs: tuple[Any, ...], _: Tensor) -> None:
    ctx.movement = inputs[3:]
    save_tensors(ctx, *inputs[:2])


def _backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = saved_tensors(ctx)
    needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
    # Torch's backward op has a second derivative, tangents and a batched form.
    if torch.is_grad_enabled() or is_transformed() or torch._C._functorch.is_legacy_batchedtensor(grad):
        pairs = [[each, each] for each in ctx.movement]
        grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
            grad, x, weight.to(x.dtype), None, *pairs, False, [0, 0], 1, [needs_x, needs_weight, False]
        )
    else:
        grad = dense(grad, channels_last=True)
        grad_weight = conv2d_weight_gradient(grad, x, weight, *ctx.movement) if needs_weight else None
        grad_x = conv2d_input_gradient(grad, x, weight, *ctx.movement) if needs_x else None
    return grad_x, grad_weight, grad.sum((0, 2, 3)) if needs_bias else None, None, None, None


differentiate(conv2d_forward, _save, _backward)
