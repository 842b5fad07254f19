"""One launch. A square is a matrix whose rows hold interleaved channels, gathered by the byte and stored as vectors."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fgvc_fast.ops._tiles import cdiv, load_float, matrix_tile, split_index

BLOCK_ROWS = tl.constexpr(16)
BLOCK_COLUMNS = tl.constexpr(128)


def crop_normalize_forward(
    pixels: Tensor,
    windows: Tensor,
    size: int,
    mean: Sequence[float],
    scale: Sequence[float],
    dtype: torch.dtype,
    squares: Tensor,
) -> None:
    programs = windows.shape[0] * cdiv(size, BLOCK_ROWS.value) * cdiv(3 * size, BLOCK_COLUMNS.value)
    _crop_normalize[(programs,)](pixels, windows, squares, pixels.shape[0], *mean, *scale, size)


@triton.jit
def _by_channel(channel: tl.tensor, red: tl.tensor, green: tl.tensor, blue: tl.tensor) -> Any:
    return tl.where(channel == 0, red, tl.where(channel == 1, green, blue)).to(tl.float32)[None, :]


@triton.jit(do_not_specialize=["count"])
def _crop_normalize(
    pixels: tl.tensor, windows: tl.tensor, squares: tl.tensor, count: tl.tensor,
    mean_r: tl.tensor, mean_g: tl.tensor, mean_b: tl.tensor, scale_r: tl.tensor, scale_g: tl.tensor, scale_b: tl.tensor,
    SIZE: tl.constexpr,
) -> None:  # fmt: skip
    rest, columns = split_index(tl.program_id(0), 3 * SIZE, BLOCK_COLUMNS)
    image, rows = split_index(rest, SIZE, BLOCK_ROWS)
    window = windows + 4 * image
    corner, width = tl.load(window), tl.load(window + 1)
    inside = (corner >= 0) & (corner < count) & (width >= 0) & (width <= count)
    inside &= corner + (SIZE - 1) * width + SIZE <= count
    channel = columns % 3
    x = tl.where(tl.load(window + 2) != 0, SIZE - 1 - columns // 3, columns // 3)
    y = tl.where(tl.load(window + 3) != 0, SIZE - 1 - rows, rows)

    offsets, mask = matrix_tile(rows, columns, SIZE, 3 * SIZE, 3 * SIZE, 1)
    values = load_float(pixels + 3 * (corner + y * width)[:, None] + (3 * x + channel)[None, :], mask & inside)
    values = (values - _by_channel(channel, mean_r, mean_g, mean_b)) * _by_channel(channel, scale_r, scale_g, scale_b)
    tl.store(squares + image * (3 * SIZE * SIZE) + offsets, tl.where(inside, values, 0), mask=mask)
