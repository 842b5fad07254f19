"""One launch each way. Both gather, so the gradient needs no atomics and is the same every time.

An image is planes of rows of pixels with `DEPTH` interleaved channels: one deep plane if it is channels-last.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fgvc_fast.ops._layout import is_channels_last
from fgvc_fast.ops._tiles import cdiv, load_float, split_index, store_tile
from fgvc_fast.ops.crop_regions import reference

MAX_COORDINATE = tl.constexpr(reference.MAX_COORDINATE)
BLOCK_ROWS = tl.constexpr(8)
BLOCK_COLUMNS = tl.constexpr(128)


def crop_regions_forward(images: Tensor, boxes: Tensor, size: int, crops: Tensor) -> None:
    _launch(_crop, images, boxes, crops, boxes.shape[0] * boxes.shape[1], size, size)


def crop_regions_backward(
    grad: Tensor, boxes: Tensor, height: int, width: int, channels_last: bool, grad_images: Tensor
) -> None:
    _launch(_crop_backward, grad_images, boxes, grad, boxes.shape[0], height, width)


def _launch(kernel: Any, images: Tensor, boxes: Tensor, crops: Tensor, targets: int, rows: int, columns: int) -> None:
    _, channels, height, width = images.shape
    depth = channels if is_channels_last(images) else 1
    planes = channels // depth
    programs = targets * planes * cdiv(rows, BLOCK_ROWS.value) * cdiv(columns * depth, BLOCK_COLUMNS.value)
    kernel[(programs,)](
        images, boxes, crops, *crops.stride()[:2], boxes.shape[1], crops.shape[3], planes, depth, height, width
    )


@triton.jit
def _axis(box: tl.tensor) -> Any:
    """A box's first pixel along one axis, and the distance from it to its last: negative if the box is empty."""
    start = tl.minimum(tl.maximum(tl.load(box), -MAX_COORDINATE), MAX_COORDINATE).to(tl.int32)
    end = tl.minimum(tl.maximum(tl.load(box + 2), -MAX_COORDINATE), MAX_COORDINATE).to(tl.int32)
    return start, end - start - 1


@triton.jit
def _pixels(box: tl.tensor, sample: tl.tensor, SIZE: tl.constexpr, LENGTH: tl.constexpr) -> Any:
    """For each sample: the pixel before it, the next pixel's weight, and whether each of the two counts."""
    STEPS: tl.constexpr = SIZE - 1 if SIZE > 1 else 1
    start, span = _axis(box)
    scaled = sample * (span % STEPS)  # the whole steps are added apart, which keeps this in 32 bits
    low = start + sample * (span // STEPS) + scaled // STEPS
    exists = (span >= 0) & (sample < SIZE)
    has_high = exists & (scaled % STEPS > 0) & (low >= -1) & (low + 1 < LENGTH)
    return low, (scaled % STEPS).to(tl.float32) / STEPS, exists & (low >= 0) & (low < LENGTH), has_high


@triton.jit
def _crop(
    images: tl.tensor, boxes: tl.tensor, crops: tl.tensor, image_stride: tl.tensor, region_stride: tl.tensor,
    M: tl.constexpr, SIZE: tl.constexpr, PLANES: tl.constexpr, DEPTH: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
) -> None:  # fmt: skip
    rest, columns = split_index(tl.program_id(0), SIZE * DEPTH, BLOCK_COLUMNS)
    rest, rows = split_index(rest, SIZE, BLOCK_ROWS)
    box, plane = rest // PLANES, rest % PLANES
    x, x_weight, has_left, has_right = _pixels(boxes + 4 * box, columns // DEPTH, SIZE, W)
    y, y_weight, has_top, has_bottom = _pixels(boxes + 4 * box + 1, rows, SIZE, H)
    top = images + ((box // M * PLANES + plane) * H + y[:, None]) * W * DEPTH + (x * DEPTH + columns % DEPTH)[None, :]

    tile = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for below in tl.static_range(2):
        has_row, row = (has_bottom if below else has_top)[:, None], top + below * W * DEPTH
        left, right = (
            load_float(row, has_row & has_left[None, :]),
            load_float(row + DEPTH, has_row & has_right[None, :]),
        )
        line = left * (1 - x_weight)[None, :] + right * x_weight[None, :]
        tile += line * (y_weight if below else 1 - y_weight)[:, None]
    crops += box // M * image_stride + box % M * region_stride + plane * SIZE * SIZE * DEPTH
    store_tile(crops, rows, columns, SIZE, SIZE * DEPTH, tile)


@triton.jit
def _samples(box: tl.tensor, pixel: tl.tensor, SIZE: tl.constexpr) -> Any:
    """For each pixel: the first sample that may touch it, and its signed gap in units of 1/STEPS pixel.

    Also the gap's growth per sample, and how many samples to try: none if the box misses all of these pixels.
    """
    STEPS: tl.constexpr = SIZE - 1 if SIZE > 1 else 1
    start, span = _axis(box)
    offset = (pixel - start).to(tl.int64)
    first = tl.where(offset > 0, (offset - 1) * STEPS // tl.maximum(span, 1) + 1, 0)
    touched = tl.max(((offset >= 0) & (offset <= span)).to(tl.int32), 0) > 0
    taps = tl.where(touched, tl.minimum(tl.cdiv(2 * STEPS, tl.maximum(span, 1)), SIZE), 0)
    gap = first * span - offset * STEPS
    usable = (offset >= 0) & (offset <= span) & (first < SIZE) & (gap < STEPS)
    return tl.where(usable, first, SIZE).to(tl.int32), tl.where(usable, gap, 0).to(tl.int32), span, taps


@triton.jit
def _crop_backward(
    grad_images: tl.tensor, boxes: tl.tensor, grad: tl.tensor, image_stride: tl.tensor, region_stride: tl.tensor,
    M: tl.constexpr, SIZE: tl.constexpr, PLANES: tl.constexpr, DEPTH: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
) -> None:  # fmt: skip
    STEPS: tl.constexpr = SIZE - 1 if SIZE > 1 else 1
    rest, columns = split_index(tl.program_id(0), W * DEPTH, BLOCK_COLUMNS)
    rest, rows = split_index(rest, H, BLOCK_ROWS)
    image, plane = rest // PLANES, rest % PLANES
    boxes += image * M * 4
    grad += image * image_stride + plane * SIZE * SIZE * DEPTH

    tile = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for _ in range(M):
        first_x, gap_x, span_x, taps_x = _samples(boxes, columns // DEPTH, SIZE)
        first_y, gap_y, span_y, taps_y = _samples(boxes + 1, rows, SIZE)
        for tap_y in range(taps_y):
            y, y_weight = first_y + tap_y, STEPS - tl.abs(gap_y + tap_y * span_y)
            row, has_row = grad + y.to(tl.int64)[:, None] * SIZE * DEPTH, ((y < SIZE) & (y_weight > 0))[:, None]
            for tap_x in range(taps_x):
                x, x_weight = first_x + tap_x, STEPS - tl.abs(gap_x + tap_x * span_x)
                mask = has_row & ((x < SIZE) & (x_weight > 0))[None, :]
                weights = y_weight.to(tl.float32)[:, None] * x_weight.to(tl.float32)[None, :]
                tile += weights * load_float(row + (x * DEPTH + columns % DEPTH)[None, :], mask)
        boxes += 4
        grad += region_stride
    store_tile(grad_images + rest * H * W * DEPTH, rows, columns, H, W * DEPTH, tile / (STEPS * STEPS))
