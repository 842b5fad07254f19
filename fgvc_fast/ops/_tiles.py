"""Building blocks of the Triton kernels.

Sizes that a model fixes (channels, positions) are compile-time constants, which lets rows such as 196 load as vectors.
The batch size never is, so a new one compiles nothing. Tiles are chosen from the shape and not autotuned, which keeps
results reproducible and graph capture safe.

Run-time integers are annotated `tl.tensor`, because `int` would pin them to 32 bits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fgvc_fast.ops._layout import is_channels_last

MAP_TILE = 2048  # elements per program and step: 16 for each thread
ALL_REGISTERS = {"maxnreg": 255}  # a launch option, without which ptxas may spill to stay under a round number of them


def cdiv(a: int, b: int) -> int:
    # Triton's own host helpers cost microseconds a call.
    return -(-a // b)


def power_of_two(size: int, low: int = 1, high: int = 2**30) -> int:
    """The smallest power of two that holds `size`, within the limits."""
    return max(low, min(high, 1 << (size - 1).bit_length()))


def dot_precision() -> str:
    """float32 products use TF32 only if torch's own may. Three TF32 products give float32's accuracy."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


class MapTiling(NamedTuple):
    constants: dict[str, Any]
    reducing: tuple[int]  # the grid with a program per image and block of channels
    sweeping: tuple[int]  # the grid with a program per tile


def map_tiling(maps: Tensor) -> MapTiling:
    batch, channels, height, width = maps.shape
    positions, channels_last = height * width, is_channels_last(maps)
    if channels_last:
        # 32 blocks of channels fill a GPU at batch 8; 16 channels are still a whole memory sector.
        block_c = power_of_two(cdiv(channels, 32), 16, 64)
        block_s = power_of_two(positions, high=MAP_TILE // block_c)
    else:
        block_s = power_of_two(positions, high=256)
        block_c = power_of_two(cdiv(channels, 32), high=MAP_TILE // block_s)
    constants = {"C": channels, "S": positions, "CHANNELS_LAST": channels_last, "BLOCK_C": block_c, "BLOCK_S": block_s}
    programs = batch * cdiv(channels, block_c)
    return MapTiling(constants, (programs,), (programs * cdiv(positions, block_s),))


@triton.jit
def split_index(index: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    """Peels the innermost axis off a program's index: returns the rest, and this program's `BLOCK` indices on it."""
    BLOCKS: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    return (index // BLOCKS).to(tl.int64), (index % BLOCKS).to(tl.int32) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def map_offsets(c: tl.tensor, s: tl.tensor, C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr) -> Any:
    """Within one image, for broadcastable channels `c` and positions `s`."""
    if C * S >= 2**31:
        c, s = c.to(tl.int64), s.to(tl.int64)
    return c + s * C if CHANNELS_LAST else c * S + s


@triton.jit
def map_tile(c: tl.tensor, s: tl.tensor, C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr) -> Any:
    """The offsets within one image and the mask of the tile [channels c, positions s]."""
    return map_offsets(c[:, None], s[None, :], C, S, CHANNELS_LAST), (c[:, None] < C) & (s[None, :] < S)


@triton.jit
def swept_tile(
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_S: tl.constexpr
) -> Any:
    """On the sweeping grid: this program's image, its channels, and its tile's offsets in the batch and mask."""
    rest, s = split_index(tl.program_id(0), S, BLOCK_S)
    image, c = split_index(rest, C, BLOCK_C)
    offsets, mask = map_tile(c, s, C, S, CHANNELS_LAST)
    return image, c, image * C * S + offsets, mask


@triton.jit
def load_float(pointers: tl.tensor, mask: tl.tensor) -> Any:
    return tl.load(pointers, mask=mask, other=0).to(tl.float32)


@triton.jit
def matrix_tile(
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
) -> Any:
    """The offsets and the mask of a tile of a strided matrix."""
    offsets = rows.to(tl.int64)[:, None] * row_stride + columns.to(tl.int64)[None, :] * column_stride
    return offsets, (rows[:, None] < height) & (columns[None, :] < width)


@triton.jit
def load_tile(matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor) -> Any:
    """From a row-major matrix, in its own dtype, with zeros outside."""
    offsets, mask = matrix_tile(rows, columns, height, width, width, 1)
    return tl.load(matrix + offsets, mask=mask, other=0)


@triton.jit
def store_tile(
    matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor, tile: tl.tensor
) -> None:
    offsets, mask = matrix_tile(rows, columns, height, width, width, 1)
    tl.store(matrix + offsets, tile, mask=mask)


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> Any:
    """total + a @ b on tensor cores. Factors of different dtypes meet in float32."""
    if a.dtype == b.dtype and a.dtype != tl.float32:
        total = tl.dot(a, b, total)
    else:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision=PRECISION)
    return total


@triton.jit
def not_below(value: tl.tensor, floor: tl.constexpr) -> Any:
    """The larger of the two. Unlike `tl.maximum`, it keeps a NaN."""
    return tl.where(value < floor, floor, value)
