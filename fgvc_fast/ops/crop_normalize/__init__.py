"""From packed uint8 pictures to a batch of model inputs, in one pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fgvc_fast.ops._backend import takes_reference
from fgvc_fast.ops._checks import FLOATS, INTEGERS, check_count, check_tensor
from fgvc_fast.ops._registration import fused_op
from fgvc_fast.ops.crop_normalize import reference

MAX_SIZE = 16384


def crop_normalize(
    pixels: Tensor,
    windows: Tensor,
    size: int,
    *,
    mean: Sequence[float] = (0.0, 0.0, 0.0),
    std: Sequence[float] = (1.0, 1.0, 1.0),
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Cut squares from RGB pictures of any shapes, flip them, and give (pixel − mean)·(1/std) in `dtype`.

    Before flipping, row i and column j of a square are ``pixels[corner + i·width + j]``. A square that does not lie
    within `pixels`, or has a negative width, is all zeros. There is no gradient.

    Args:
        pixels: uint8 [N, 3]: the pictures' rows, end to end.
        windows: integer [B, 4]: the index of the square's top left corner, the width of its picture, and whether to
            flip left with right and top with bottom (0 or 1).
        size: the side of each square.
        mean: per channel, on the scale of 0 to 255.
        std: likewise.
        dtype: a floating-point one, or uint8 for squares that are not normalised.

    Returns:
        [B, 3, size, size], channels-last.
    """
    check_tensor("pixels", pixels, ("N", 3), (torch.uint8,))
    check_tensor("windows", windows, ("B", 4), INTEGERS, beside=pixels)
    check_count("size", size, 1, MAX_SIZE)
    if len(mean) != 3 or len(std) != 3 or 0 in std:
        raise ValueError(f"mean and std must have three values each, and std no zero, got {mean} and {std}")
    if dtype not in FLOATS and (dtype, *mean, *std) != (torch.uint8, 0, 0, 0, 1, 1, 1):
        raise TypeError(f"dtype must be one of {list(FLOATS)}, or uint8 without mean and std, got {dtype}")
    offset, scale = [float(value) for value in mean], [1 / value for value in std]
    if takes_reference("crop_normalize", pixels, windows) or dtype is torch.float64:
        return reference.crop_normalize(pixels, windows, size, offset, scale, dtype)
    return crop_normalize_forward(pixels.contiguous(), windows.long().contiguous(), size, offset, scale, dtype)


@fused_op()
def crop_normalize_forward(
    pixels: Tensor, windows: Tensor, size: int, mean: Sequence[float], scale: Sequence[float], dtype: torch.dtype
) -> Tensor:
    shape = (windows.shape[0], 3, size, size)
    return torch.empty(shape, dtype=dtype, device=pixels.device, memory_format=torch.channels_last)
