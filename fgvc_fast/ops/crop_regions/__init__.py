"""Batched crop and bilinear resize."""

from typing import Any

import torch
from torch import Tensor

from fgvc_fast.ops._backend import takes_reference
from fgvc_fast.ops._checks import INTEGERS, check_count, check_maps, check_tensor
from fgvc_fast.ops._layout import dense, dense_stack, empty_stack, is_channels_last, memory_format
from fgvc_fast.ops._registration import Context, differentiate, fused_op, save_tensors, saved_tensors
from fgvc_fast.ops.crop_regions import reference

MAX_SIZE = 16384


def crop_regions(images: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Cut M boxes from each image and resize them: bilinear, corners aligned, no antialiasing, zeros outside the image.

    Output row i samples image row y₀ + i·(y₁ − y₀ − 1)/(size − 1), and columns likewise. An empty box gives zeros.

    Args:
        images: [B, C, H, W].
        boxes: integer [B, M, 4] as x₀, y₀, x₁, y₁, the end exclusive. Coordinates are clamped to ±2²⁹.
        size: the side of each crop.

    Returns:
        [B, M, C, size, size] in the dtype of `images`. ``out.flatten(0, 1)`` is a view in their layout.
    """
    check_maps("images", images)
    check_tensor("boxes", boxes, (images.shape[0], "M", 4), INTEGERS, beside=images)
    check_count("size", size, 1, MAX_SIZE)
    if takes_reference("crop_regions", images, boxes):
        return reference.crop_regions(images, boxes, size)
    return crop_regions_forward(dense(images), boxes.long().contiguous(), size)


@fused_op()
def crop_regions_forward(images: Tensor, boxes: Tensor, size: int) -> Tensor:
    batch, regions, channels = *boxes.shape[:2], images.shape[1]
    if is_channels_last(images):
        return empty_stack(images, (batch, regions, channels, size, size), (0, 1, 3, 4, 2))
    return images.new_empty(batch, regions, channels, size, size)


@fused_op()
def crop_regions_backward(grad: Tensor, boxes: Tensor, height: int, width: int, channels_last: bool) -> Tensor:
    shape = (grad.shape[0], grad.shape[2], height, width)
    return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=memory_format(channels_last))


def _save(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
    images, boxes, _ = inputs
    ctx.height, ctx.width = images.shape[2:]
    ctx.channels_last = is_channels_last(images)
    save_tensors(ctx, boxes)


def _backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None, None]:
    grad = dense_stack(grad, ctx.channels_last)
    return crop_regions_backward(grad, *saved_tensors(ctx), ctx.height, ctx.width, ctx.channels_last), None, None


differentiate(crop_regions_forward, _save, _backward)
