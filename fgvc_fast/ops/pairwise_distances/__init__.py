"""Distances between all pairs of rows."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor

from fgvc_fast.ops._backend import takes_reference
from fgvc_fast.ops._checks import check_choice, check_tensor
from fgvc_fast.ops._registration import (
    Context,
    differentiate,
    empty_float,
    empty_gradients,
    fused_op,
    save_tensors,
    saved_tensors,
)
from fgvc_fast.ops.pairwise_distances import reference

Metric = Literal["euclidean", "cosine", "dot"]
METRICS = get_args(Metric)


def pairwise_distances(x: Tensor, y: Tensor | None = None, *, metric: Metric = "euclidean") -> Tensor:
    """The distance from every row of `x` to every row of `y`.

    Args:
        x: [N, D].
        y: [M, D]. Leave it out for the distances within `x`, which take half the work.
        metric: ``"euclidean"`` is the squared distance ‖x‖² + ‖y‖² − 2x·y: never negative, and exactly 0 on the
            diagonal without `y`. ``"cosine"`` is 1 − cos; a zero vector is at distance 1 from everything and gets no
            gradient. ``"dot"`` is −x·y.

    Returns:
        [N, M] in float32, or float64 for float64 inputs.
    """
    check_tensor("x", x, ("N", "D"))
    check_choice("metric", metric, METRICS)
    if y is not None:
        check_tensor("y", y, ("M", x.shape[1]), beside=x)
        dtype = torch.promote_types(x.dtype, y.dtype)
        x, y = x.to(dtype), y.to(dtype).contiguous()
    if takes_reference("pairwise_distances", x, x if y is None else y):
        return reference.pairwise_distances(x, y, metric=metric)
    return pairwise_distances_forward(x.contiguous(), y, metric)[0]


@fused_op()
def pairwise_distances_forward(x: Tensor, y: Tensor | None, metric: str) -> tuple[Tensor, Tensor]:
    rows, columns = x.shape[0], (x if y is None else y).shape[0]
    squared_norms = empty_float(x, rows if y is None else rows + columns)  # of x, then of y
    return empty_float(x, rows, columns), squared_norms


@fused_op()
def pairwise_distances_backward(
    grad: Tensor,
    scale: Tensor | None,
    x: Tensor,
    y: Tensor | None,
    distances: Tensor | None,
    squared_norms: Tensor,
    metric: str,
    needs_x: bool,
    needs_y: bool,
) -> tuple[Tensor, Tensor]:
    """The distances' gradient is `grad` times the scalar `scale`. Only the cosine metric needs `distances`."""
    return empty_gradients(x, y, needs_x, needs_y)


def _save(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.metric = inputs[2]
    save_tensors(ctx, *inputs[:2], output[0] if ctx.metric == "cosine" else None, output[1])


def _backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    needs_x, needs_y = ctx.needs_input_grad[:2]
    grad_x, grad_y = pairwise_distances_backward(
        grad.contiguous(), None, *saved_tensors(ctx), ctx.metric, needs_x, needs_y
    )
    return grad_x if needs_x else None, grad_y if needs_y else None, None


differentiate(pairwise_distances_forward, _save, _backward)
