"""Second-order pooling with the signed root and L2 normalisation."""

import math
from typing import Any

import torch
from torch import Tensor

from fgvc_fast.ops._backend import takes_reference
from fgvc_fast.ops._checks import check_maps, check_tensor
from fgvc_fast.ops._layout import dense
from fgvc_fast.ops._registration import (
    Context,
    differentiate,
    empty_float,
    empty_gradients,
    fused_op,
    save_tensors,
    saved_tensors,
)
from fgvc_fast.ops.bilinear_pool import reference


def bilinear_pool(x: Tensor, y: Tensor | None = None, *, eps: float = 1e-5) -> Tensor:
    """sign(G)·√(|G| + eps), flattened and L2-normalised, where G is the mean over positions of the outer product x·yᵀ.

    Value and gradient are 0 where G is 0, so an all-zero map gives zeros.

    Args:
        x: [B, Cx, H, W].
        y: [B, Cy, H, W]. Leave it out to pool `x` with itself, which takes half the work.
        eps: added under the root, where it bounds the gradient.

    Returns:
        [B, Cx·Cy] in the inputs' common dtype.
    """
    check_maps("x", x)
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, got {eps}")
    if y is x:
        y = None
    if y is not None:
        check_tensor("y", y, (x.shape[0], "Cy", *x.shape[2:]), beside=x)
        dtype = torch.promote_types(x.dtype, y.dtype)
        x, y = x.to(dtype), y.to(dtype)
    if takes_reference("bilinear_pool", x, x if y is None else y):
        return reference.bilinear_pool(x, y, eps=eps)
    return bilinear_pool_forward(dense(x), None if y is None else dense(y), eps)[0].to(x.dtype)


@fused_op()
def bilinear_pool_forward(x: Tensor, y: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    # The backward pass divides by the output, whose small entries float16 would flush to zero.
    dtype = torch.float32 if x.dtype is torch.float16 else x.dtype
    out = x.new_empty(x.shape[0], x.shape[1] * (x if y is None else y).shape[1], dtype=dtype)
    squared_norms = empty_float(x, x.shape[0])
    return out, squared_norms


@fused_op()
def bilinear_pool_backward(
    grad: Tensor, x: Tensor, y: Tensor | None, out: Tensor, squared_norms: Tensor, needs_x: bool, needs_y: bool
) -> tuple[Tensor, Tensor]:
    return empty_gradients(x, y, needs_x, needs_y)


def _save(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    save_tensors(ctx, *inputs[:2], *output)


def _backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    needs_x, needs_y = ctx.needs_input_grad[:2]
    grad_x, grad_y = bilinear_pool_backward(grad.contiguous(), *saved_tensors(ctx), needs_x, needs_y)
    return grad_x if needs_x else None, grad_y if needs_y else None, None


differentiate(bilinear_pool_forward, _save, _backward)
