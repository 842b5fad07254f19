"""torchvision's image functionals, and noise, for batches, with a parameter for each image.

Images are uint8 [B, 3, H, W] and parameters float32 [B]. Nothing here waits for the device. Nor is anything a
convolution or a matrix product, whose results would depend on the batch, on TF32 and on autocast.

On a CPU, the kernels of `in_place` take their place, and these are the reference.
"""

from functools import lru_cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_fast.data.transfer import upload

NOISE_SIGMA = 0.03 * 255
NOISE_PATTERNS = 2**20


def _each(parameter: Tensor) -> Tensor:
    return parameter.view(-1, 1, 1, 1)


def _planes(images: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """A copy with the channels apart: a CPU broadcasts slowly along an innermost axis of three."""
    return images.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _bytes(values: Tensor) -> Tensor:
    """Floats from 0 to 255, truncated. A CPU is quicker by way of int16."""
    return (values.short() if values.is_cpu else values).byte()


def _grey(planes: Tensor) -> Tensor:
    red, green, blue = planes.split(1, 1)
    return (0.2989 * red).add_(0.587 * green).add_(0.114 * blue).floor_()


def _blend(planes: Tensor, other: Tensor, factor: Tensor) -> Tensor:
    """`other` at a factor of 0, and `planes`, which is overwritten, at 1."""
    return _bytes(planes.sub_(other).mul_(_each(factor)).add_(other).clamp_(0, 255))


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return _bytes(images.float().mul_(_each(factor)).clamp_(max=255))


def saturation(images: Tensor, factor: Tensor) -> Tensor:
    planes = _planes(images)
    return _blend(planes, _grey(planes), factor)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    planes = _planes(images)
    total = _grey(planes).sum((1, 2, 3), dtype=torch.int64)  # exact, so the same in any order
    return _blend(planes, _each(total / (images.shape[2] * images.shape[3])), factor)


def sharpness(images: Tensor, factor: Tensor) -> Tensor:
    """Blend with a 3×3 smoothing. The outermost pixels stay as they are."""
    wide = images.short()
    rows = (wide[..., :-2] + wide[..., 1:-1]).add_(wide[..., 2:])
    centres = wide[..., 1:-1, 1:-1]
    sums = (rows[:, :, :-2] + rows[:, :, 1:-1]).add_(rows[:, :, 2:]).add_(centres, alpha=4)
    result = images.clone()
    result[..., 1:-1, 1:-1] = _blend(centres.float(), sums.float().div_(13).round_(), factor)
    return result


def blur_weights(sigma: Tensor) -> list[Tensor]:
    """Of the pixels one and two away, against 1 for the centre."""
    return [(-0.5 * distance**2 / _each(sigma).square()).exp() for distance in (1, 2)]


def blur(images: Tensor, sigma: Tensor) -> Tensor:
    """A 5×5 Gaussian, reflected at the edges."""
    near, far = blur_weights(sigma)
    values = F.pad(images.float(), (2, 2, 2, 2), "reflect")
    for axis in (2, 3):
        taps = [values.narrow(axis, start, images.shape[axis]) for start in range(5)]
        values = (taps[0] + taps[4]).mul_(far).add_((taps[1] + taps[3]).mul_(near)).add_(taps[2])
    return _bytes(values.div_((1 + 2 * (near + far)).square()).round_())


@lru_cache(maxsize=1)
def noise_patterns(length: int, device: torch.device) -> Tensor:
    """[NOISE_PATTERNS, length]: overlapping stretches of one fixed Gaussian sequence, the same on every device."""
    sequence = np.random.default_rng(0).normal(0, NOISE_SIGMA, NOISE_PATTERNS + length - 1)
    return upload(sequence.round().astype(np.int16), device).unfold(0, length, 1)


def noise(images: Tensor, pattern: Tensor) -> Tensor:
    pixels = images.movedim(1, 3)
    added = noise_patterns(pixels[0].numel(), images.device)[pattern.long()]
    return added.reshape(pixels.shape).add_(pixels).clamp_(0, 255).byte().movedim(3, 1)


def posterize(images: Tensor, bits: Tensor) -> Tensor:
    dropped = _each(8 - bits).byte()
    return images >> dropped << dropped


def solarize(images: Tensor, threshold: Tensor) -> Tensor:
    """Invert the values from `threshold` up, which is at most 255."""
    return images ^ (images >= _each(threshold.ceil().byte())).byte().mul_(255)


def autocontrast(images: Tensor) -> Tensor:
    """Stretch each channel to the whole range, unless it is flat."""
    planes = _planes(images)
    low, high = planes.amin((2, 3), keepdim=True), planes.amax((2, 3), keepdim=True)
    flat = low == high
    step = ((high - low) * (1 / 255)).masked_fill_(flat, 1)
    return _bytes(planes.sub_(low.masked_fill_(flat, 0)).div_(step).clamp_(max=255))


def equalize(images: Tensor) -> Tensor:
    """Flatten each channel's histogram as Pillow does, which leaves the brightest value out of the count."""
    values = _planes(images, torch.int64).flatten(2)
    counts = values.new_zeros(*images.shape[:2], 256).scatter_add_(2, values, values.new_ones(()).expand_as(values))
    darker = counts.cumsum(2) - counts
    step = darker.masked_fill(counts == 0, 0).amax(2, keepdim=True) // 255
    table = ((darker + step // 2) // step.clamp(min=1)).clamp_(max=255)
    table = torch.where(step > 0, table, torch.arange(256, device=images.device))
    return table.byte().gather(2, values).view(images.shape)


def warp(images: Tensor, matrices: Tensor, mode: str) -> Tensor:
    """Sample square images at `matrices` [B, 2, 3] times (x, y, 1), with the edges at ±1 and black beyond them."""
    side = images.shape[3]
    steps = (torch.arange(side, device=images.device) * 2 + 1) / side - 1
    by_x, by_y, offset = matrices[..., None, None].unbind(2)  # [B, 2, 1, 1]
    grid = (by_x * steps + (by_y * steps[:, None] + offset)).permute(0, 2, 3, 1)
    return _bytes(F.grid_sample(images.float(), grid, mode, align_corners=False).round_())


warp_nearest = partial(warp, mode="nearest")
warp_bilinear = partial(warp, mode="bilinear")
