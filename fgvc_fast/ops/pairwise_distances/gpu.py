"""One launch each way: the norms and the metric are fused into the product. All axes but the last count as rows."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fgvc_fast.ops._tiles import cdiv, load_float, load_tile, multiply_add, not_below, store_tile
from fgvc_fast.ops.pairwise_distances import reference

ZERO_SQUARED_NORM = tl.constexpr(reference.ZERO_SQUARED_NORM)
PRECISION = tl.constexpr("tf32x3")  # never plain TF32, whose products would not cancel against the norms
BLOCK = tl.constexpr(64)
BACKWARD_STEP = tl.constexpr(16)  # along the summed axis; 32, or a third stage, would spill registers


def pairwise_distances_forward(
    x: Tensor, y: Tensor | None, metric: str, distances: Tensor, squared_norms: Tensor
) -> None:
    rows, columns = distances.shape
    _distances[(cdiv(rows, BLOCK.value) * cdiv(columns, BLOCK.value),)](
        x, x if y is None else y, distances, squared_norms, rows, columns, x.shape[-1], metric, y is None,
    )  # fmt: skip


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
    grad_x: Tensor,
    grad_y: Tensor,
) -> None:
    left = (x, len(grad), 0)  # the rows, their number, and where their squared norms start
    right = left if y is None else (y, len(y), len(x))
    depth = x.shape[-1]
    for needed, own, other, out in ((needs_x, left, right, grad_x), (needs_y, right, left, grad_y)):
        if needed:
            _distances_backward[(cdiv(own[1], BLOCK.value) * cdiv(depth, BLOCK.value),)](
                grad, scale, distances, squared_norms, *own, *other, out, depth, metric, y is None, out is grad_y,
                num_warps=8, num_stages=2,
            )  # fmt: skip


@triton.jit
def _inverse_norm(squared_norm: tl.tensor) -> Any:
    return tl.where(squared_norm <= ZERO_SQUARED_NORM, 0.0, 1 / tl.sqrt(squared_norm))


@triton.jit
def distance_tile(
    x: tl.tensor, y: tl.tensor, i: tl.tensor, j: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    D: tl.constexpr, METRIC: tl.constexpr, SYMMETRIC: tl.constexpr,
) -> Any:  # fmt: skip
    """The distances [i, j], and the squared norms of both sides."""
    STEP: tl.constexpr = 16 if x.dtype.element_ty == tl.float32 else 32  # three TF32 products need more registers
    products = tl.zeros((i.shape[0], j.shape[0]), tl.float32)
    x_squares, y_squares = tl.zeros((i.shape[0], STEP), tl.float32), tl.zeros((j.shape[0], STEP), tl.float32)
    for start in range(0, D, STEP):
        d = start + tl.arange(0, STEP)
        left, right = load_tile(x, i, d, rows, D), load_tile(y, j, d, columns, D)
        products = multiply_add(left, tl.trans(right), products, PRECISION)
        x_squares += left.to(tl.float32) * left.to(tl.float32)
        y_squares += right.to(tl.float32) * right.to(tl.float32)
    x_square, y_square = tl.sum(x_squares, 1), tl.sum(y_squares, 1)
    if METRIC == "dot":
        tile = -products
    elif METRIC == "cosine":
        tile = 1 - products * (_inverse_norm(x_square)[:, None] * _inverse_norm(y_square)[None, :])
    else:
        tile = not_below(x_square[:, None] + y_square[None, :] - 2 * products, 0.0)
        if SYMMETRIC:
            tile *= (i[:, None] != j[None, :]).to(tl.float32)
    return tile, x_square, y_square


@triton.jit(do_not_specialize=["rows", "columns"])
def _distances(
    x: tl.tensor, y: tl.tensor, distances: tl.tensor, squared_norms: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    D: tl.constexpr, METRIC: tl.constexpr, SYMMETRIC: tl.constexpr,
) -> None:  # fmt: skip
    block_i, block_j = tl.program_id(0) // tl.cdiv(columns, BLOCK), tl.program_id(0) % tl.cdiv(columns, BLOCK)
    if SYMMETRIC and block_j < block_i:  # its mirror image writes this tile
        return
    i, j = block_i * BLOCK + tl.arange(0, BLOCK), block_j * BLOCK + tl.arange(0, BLOCK)
    tile, x_square, y_square = distance_tile(x, y, i, j, rows, columns, D, METRIC, SYMMETRIC)
    store_tile(distances, i, j, rows, columns, tile)
    if SYMMETRIC:
        tl.store(squared_norms + i, x_square, mask=(i < rows) & (block_j == block_i))
        if block_j > block_i:
            store_tile(distances, j, i, rows, columns, tl.trans(tile))
    else:
        tl.store(squared_norms + i, x_square, mask=(i < rows) & (block_j == 0))
        tl.store(squared_norms + rows + j, y_square, mask=(j < columns) & (block_i == 0))


@triton.jit
def _load_pairs(
    pairs: tl.tensor, i: tl.tensor, j: tl.tensor, rows: tl.tensor, columns: tl.tensor, TRANSPOSED: tl.constexpr
) -> Any:
    return tl.trans(load_tile(pairs, j, i, columns, rows)) if TRANSPOSED else load_tile(pairs, i, j, rows, columns)


@triton.jit(do_not_specialize=["rows", "own_norms", "columns", "other_norms"])
def _distances_backward(
    grad: tl.tensor, scale: tl.tensor, distances: tl.tensor, squared_norms: tl.tensor,
    own: tl.tensor, rows: tl.tensor, own_norms: tl.tensor,
    other: tl.tensor, columns: tl.tensor, other_norms: tl.tensor, grad_rows: tl.tensor,
    D: tl.constexpr, METRIC: tl.constexpr, SYMMETRIC: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """Under every metric, row i's gradient is slopeᵢ·(Σⱼ weightᵢⱼ·otherⱼ − pullᵢ·ownᵢ)."""
    i = tl.program_id(0) // tl.cdiv(D, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    d = tl.program_id(0) % tl.cdiv(D, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    mixed, pulls = tl.zeros((BLOCK, BLOCK), tl.float32), tl.zeros((BLOCK, BACKWARD_STEP), tl.float32)
    for start in range(0, columns, BACKWARD_STEP):
        j = start + tl.arange(0, BACKWARD_STEP)
        weights = _load_pairs(grad, i, j, rows, columns, TRANSPOSED)
        if SYMMETRIC:
            weights += _load_pairs(grad, i, j, rows, columns, True)
            if METRIC == "euclidean":  # the diagonal is constant, and under a square root its weight is huge
                weights = tl.where(i[:, None] == j[None, :], 0.0, weights)
        if METRIC == "cosine":
            square = load_float(squared_norms + other_norms + j, j < columns)
            weights *= _inverse_norm(square)[None, :]
        if other.dtype.element_ty == tl.bfloat16:  # float16 lacks the range
            weights = weights.to(tl.bfloat16)
        mixed = multiply_add(weights, load_tile(other, j, d, columns, D), mixed, PRECISION)
        # From the weights as rounded, or the two terms would not cancel.
        if METRIC == "euclidean":
            pulls += weights.to(tl.float32)
        if METRIC == "cosine":
            cosines = 1 - _load_pairs(distances, i, j, rows, columns, TRANSPOSED)
            pulls += weights.to(tl.float32) * cosines * tl.sqrt(square)[None, :]

    pull, slope = tl.sum(pulls, 1), tl.full((BLOCK,), -2 if METRIC == "euclidean" else -1, tl.float32)
    if METRIC == "cosine":
        inverse = _inverse_norm(load_float(squared_norms + own_norms + i, i < rows))
        pull, slope = pull * inverse, slope * inverse
    if scale is not None:
        slope *= tl.load(scale)
    if METRIC != "dot":
        mixed -= pull[:, None] * load_tile(own, i, d, rows, D).to(tl.float32)
    store_tile(grad_rows, i, d, rows, D, slope[:, None] * mixed)
