"""Forward, the product is fused with the root, so G never reaches memory. Backward, plain products go to cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fgvc_fast.ops._layout import is_channels_last
from fgvc_fast.ops._tiles import (
    cdiv,
    dot_precision,
    load_float,
    load_tile,
    map_tile,
    multiply_add,
    not_below,
    power_of_two,
    split_index,
    store_tile,
)

SMALLEST_SQUARED_NORM = tl.constexpr(1e-24)
CHUNK = tl.constexpr(2048)  # outputs per step of the passes over them
PARTS = tl.constexpr(32)  # programs that share an image's dot product
BLOCK = tl.constexpr(64)


def bilinear_pool_forward(x: Tensor, y: Tensor | None, eps: float, out: Tensor, squared_norms: Tensor) -> None:
    right = x if y is None else y
    batch, rows, height, width = x.shape
    columns = right.shape[1]
    large = x.element_size() == 2 and min(rows, columns) >= 1024
    block_x, block_y = (power_of_two(channels, 16, 128 if large else 64) for channels in (rows, columns))
    tiles = cdiv(rows, block_x) * cdiv(columns, block_y)
    tile_sums = squared_norms.new_empty(batch, tiles)
    _take_roots[(batch * tiles,)](
        x, right, out, tile_sums, eps, rows, columns, height * width, is_channels_last(x), is_channels_last(right),
        y is None, block_x, block_y, dot_precision(), num_warps=8 if large else 4,
    )  # fmt: skip
    _normalise[(batch * cdiv(rows * columns, CHUNK.value),)](
        out, tile_sums, squared_norms, rows * columns, tiles, power_of_two(tiles)
    )


def bilinear_pool_backward(
    grad: Tensor,
    x: Tensor,
    y: Tensor | None,
    out: Tensor,
    squared_norms: Tensor,
    needs_x: bool,
    needs_y: bool,
    grad_x: Tensor,
    grad_y: Tensor,
) -> None:
    right = x if y is None else y
    batch, rows, height, width = x.shape
    columns = right.shape[1]
    part_sums = squared_norms.new_empty(batch, PARTS.value)
    factor = out.new_empty(batch, rows, columns)
    _project[(batch * PARTS.value,)](grad, out, part_sums, rows * columns, num_warps=8)
    _product_gradient[(batch * cdiv(rows, BLOCK.value) * cdiv(columns, BLOCK.value),)](
        grad, out, part_sums, squared_norms, factor, rows, columns, height * width, y is None, num_warps=8
    )
    if needs_x:
        _mix(factor, right, grad_x)
    if needs_y:
        _mix(factor.mT, x, grad_y)


def _mix(weights: Tensor, maps: Tensor, out: Tensor) -> None:
    """out = weights @ maps over the channels, written in the layout of `out`."""
    a, b, product = weights, maps.flatten(2), out.flatten(2)
    if is_channels_last(out):
        a, b, product = b.mT, a.mT, product.mT
    if weights.dtype == out.dtype:
        torch.bmm(a, b, out=product)
    else:  # float16 lacks the range of the weights
        product.copy_(torch.bmm(a.float(), b.float(), out=torch.empty_like(product, dtype=torch.float32)))


@triton.jit
def _take_roots(
    x: tl.tensor, y: tl.tensor, out: tl.tensor, tile_sums: tl.tensor, eps: float,
    CX: tl.constexpr, CY: tl.constexpr, S: tl.constexpr, X_CHANNELS_LAST: tl.constexpr, Y_CHANNELS_LAST: tl.constexpr,
    SYMMETRIC: tl.constexpr, BLOCK_X: tl.constexpr, BLOCK_Y: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    rest, j = split_index(tl.program_id(0), CY, BLOCK_Y)
    image, i = split_index(rest, CX, BLOCK_X)
    if SYMMETRIC and tl.min(j, 0) < tl.min(i, 0):  # its mirror image writes this tile
        tl.store(tile_sums + tl.program_id(0), 0.0)
        return

    total = tl.zeros((BLOCK_X, BLOCK_Y), tl.float32)
    for start in range(0, S, 32):
        s = start + tl.arange(0, 32)
        x_offsets, x_mask = map_tile(i, s, CX, S, X_CHANNELS_LAST)
        y_offsets, y_mask = map_tile(j, s, CY, S, Y_CHANNELS_LAST)
        left = tl.load(x + image * CX * S + x_offsets, mask=x_mask, other=0)
        right = tl.load(y + image * CY * S + y_offsets, mask=y_mask, other=0)
        total = multiply_add(left, tl.trans(right), total, PRECISION)

    squares = tl.where(total == 0, 0.0, tl.abs(total) / S + eps)
    roots = (tl.where(total < 0, -1.0, 1.0) * tl.sqrt(squares)).to(out.dtype.element_ty)
    tile_sum = tl.sum(tl.sum(squares, 1), 0)
    store_tile(out + image * CX * CY, i, j, CX, CY, roots)
    if SYMMETRIC and tl.min(j, 0) > tl.min(i, 0):
        store_tile(out + image * CX * CY, j, i, CY, CX, tl.trans(roots))
        tile_sum *= 2
    tl.store(tile_sums + tl.program_id(0), tile_sum)


@triton.jit
def _normalise(
    out: tl.tensor, tile_sums: tl.tensor, squared_norms: tl.tensor,
    SIZE: tl.constexpr, TILES: tl.constexpr, BLOCK_TILES: tl.constexpr,
) -> None:  # fmt: skip
    image, index = split_index(tl.program_id(0), SIZE, CHUNK)
    tile = tl.arange(0, BLOCK_TILES)
    squared_norm = tl.sum(load_float(tile_sums + image * TILES + tile, tile < TILES), 0)
    tl.store(squared_norms + image, squared_norm, mask=tl.min(index, 0) == 0)
    pointers = out + image * SIZE + index
    scale = 1 / tl.sqrt(not_below(squared_norm, SMALLEST_SQUARED_NORM))
    tl.store(pointers, load_float(pointers, index < SIZE) * scale, mask=index < SIZE)


@triton.jit
def _project(grad: tl.tensor, out: tl.tensor, part_sums: tl.tensor, SIZE: tl.constexpr) -> None:
    image, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    sums = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, SIZE, PARTS * CHUNK):
        index = start + part * CHUNK + tl.arange(0, CHUNK)
        sums += load_float(grad + image * SIZE + index, index < SIZE) * load_float(
            out + image * SIZE + index, index < SIZE
        )
    tl.store(part_sums + tl.program_id(0), tl.sum(sums, 0))


@triton.jit
def _product_gradient(
    grad: tl.tensor, out: tl.tensor, part_sums: tl.tensor, squared_norms: tl.tensor, factor: tl.tensor,
    CX: tl.constexpr, CY: tl.constexpr, S: tl.constexpr, SYMMETRIC: tl.constexpr,
) -> None:  # fmt: skip
    """(g − y⟨g, y⟩) / (2‖root‖²|y|·S), plus its transpose for one input, whose gradient is then a single product."""
    rest, j = split_index(tl.program_id(0), CY, BLOCK)
    image, i = split_index(rest, CX, BLOCK)
    start = image * CX * CY
    projection = tl.sum(tl.load(part_sums + image * PARTS + tl.arange(0, PARTS)), 0)
    upstream = load_tile(grad + start, i, j, CX, CY).to(tl.float32)
    if SYMMETRIC:
        upstream += tl.trans(load_tile(grad + start, j, i, CY, CX).to(tl.float32))
        projection *= 2
    y = load_tile(out + start, i, j, CX, CY).to(tl.float32)
    scale = 0.5 / not_below(tl.load(squared_norms + image), SMALLEST_SQUARED_NORM) / S
    store_tile(factor + start, i, j, CX, CY, tl.where(y == 0, 0.0, (upstream - y * projection) * scale / tl.abs(y)))
