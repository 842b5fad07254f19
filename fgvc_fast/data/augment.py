"""The random changes to training images. The host draws what happens to each image, and the device does it."""

import itertools
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.transforms import AutoAugment

from fgvc_fast.config import Augmentation
from fgvc_fast.data import adjustments, in_place
from fgvc_fast.data.transfer import upload

Numbers = NDArray[Any]  # with a row for each image
Uniform = Callable[[int], Numbers]  # gives that many numbers in [0, 1) for each image, as [numbers, images]


class Draws(NamedTuple):
    """The random numbers of `images` consecutive images of a run, starting with number `first`."""

    seed: int
    first: int
    images: int

    def uniform(self, name: Augmentation, numbers: int) -> Numbers:
        """[numbers, images] in [0, 1). Each augmentation has its own stream, in which each image has its own place."""
        stream = np.random.PCG64([zlib.crc32(name.encode()), self.seed]).advance(self.first * numbers)
        return np.random.Generator(stream).random((self.images, numbers)).T


def _change(images: Tensor, chosen: Numbers, adjust: Callable[..., Tensor], *parameters: Numbers) -> None:
    """Adjust the chosen images in place, each with its own row of the parameters."""
    if not chosen.any():
        return
    pixels = images.movedim(1, 3)
    values = [upload(each[chosen].astype(np.float32, order="C"), images.device) for each in parameters]
    if in_place.suits(pixels):
        in_place.KERNELS[adjust](pixels, torch.from_numpy(np.flatnonzero(chosen)), *values)
    else:
        # Contiguous, so that each moves as one block. Indexing would move them by the byte.
        targets = list(itertools.compress(pixels, chosen))
        adjusted = adjust(torch.stack(targets).movedim(3, 1), *values)
        torch._foreach_copy_(targets, adjusted.movedim(1, 3).contiguous().unbind())


def _between(low: float, high: float, shares: Numbers) -> Numbers:
    return low + (high - low) * shares


def affine_matrices(degrees: Numbers, scale: Numbers | float = 1, shift: Numbers | None = None) -> Numbers:
    """What `warp` needs to turn images clockwise, enlarge them, and shift them by shares [B, 2] of their side."""
    cos, sin = np.cos(np.radians(degrees)) / scale, np.sin(np.radians(degrees)) / scale
    x, y = (0, 0) if shift is None else -2 * shift.T
    return np.array([[cos, sin, cos * x + sin * y], [-sin, cos, cos * y - sin * x]]).transpose(2, 0, 1)


def _affine(images: Tensor, uniform: Uniform) -> None:
    chance, turn, zoom, *moves = uniform(5)
    side = images.shape[3]
    shift = np.round(_between(-0.1, 0.1, np.stack(moves, 1)) * side) / side
    matrices = affine_matrices(_between(-15, 15, turn), _between(0.9, 1.1, zoom), shift)
    _change(images, chance < 0.5, adjustments.warp_bilinear, matrices)


def _shear_matrices(slope: Numbers) -> Numbers:
    return np.eye(2, 3) + slope[:, None, None] * np.array([[0, 1, 1], [0, 0, 0]])  # the top row stays in place


# The operations of AutoAugment's ImageNet policy: the adjustment, and its parameters at a strength in [−1, 1].
OPERATIONS: dict[str, tuple[Callable[..., Tensor], Callable[[Numbers], list[Numbers]]]] = {
    "AutoContrast": (adjustments.autocontrast, lambda strength: []),
    "Color": (adjustments.saturation, lambda strength: [1 + 0.9 * strength]),
    "Contrast": (adjustments.contrast, lambda strength: [1 + 0.9 * strength]),
    "Equalize": (adjustments.equalize, lambda strength: []),
    "Invert": (torch.bitwise_not, lambda strength: []),
    "Posterize": (adjustments.posterize, lambda strength: [8 - np.round(4 * abs(strength))]),
    "Rotate": (adjustments.warp_nearest, lambda strength: [affine_matrices(-30 * strength)]),
    "Sharpness": (adjustments.sharpness, lambda strength: [1 + 0.9 * strength]),
    "ShearX": (adjustments.warp_nearest, lambda strength: [_shear_matrices(0.3 * strength)]),
    "Solarize": (adjustments.solarize, lambda strength: [255 * (1 - abs(strength))]),
}


@cache
def _policy() -> Numbers:
    """[sub-policies, 2]: the two steps of each."""
    steps = [[(name, odds, (level or 0) / 9) for name, odds, level in pair] for pair in AutoAugment().policies]
    return np.array(steps, [("name", "U16"), ("probability", float), ("strength", float)])


def _auto_augment(images: Tensor, uniform: Uniform) -> None:
    pick, *numbers = uniform(5)
    pairs = _policy()[(pick * len(_policy())).astype(int)]
    for step, chance, sign in zip(pairs.T, numbers[:2], numbers[2:], strict=True):
        strength = np.where(sign < 0.5, -step["strength"], step["strength"])
        applied = chance < step["probability"]
        for name in set(step["name"][applied]):
            adjust, parameters = OPERATIONS[name]
            _change(images, applied & (step["name"] == name), adjust, *parameters(strength))


def _colour(images: Tensor, uniform: Uniform) -> None:
    order, light, vivid = uniform(3)
    brightness, saturation = _between(0.874, 1.126, light), _between(0.5, 1.5, vivid)
    _change(images, order < 0.5, adjustments.saturation, saturation)
    _change(images, np.full(len(images), True), adjustments.brightness, brightness)
    _change(images, order >= 0.5, adjustments.saturation, saturation)


def _sharpness(images: Tensor, uniform: Uniform) -> None:
    (chance,) = uniform(1)
    _change(images, chance < 0.5, adjustments.sharpness, np.full(len(images), 2))


def _blur(images: Tensor, uniform: Uniform) -> None:
    chance, width = uniform(2)
    _change(images, chance < 0.2, adjustments.blur, _between(0.1, 2, width))


def _noise(images: Tensor, uniform: Uniform) -> None:
    chance, pattern = uniform(2)
    _change(images, chance < 0.2, adjustments.noise, np.floor(pattern * adjustments.NOISE_PATTERNS))


# Each changes uint8 channels-last images in place. They run in this order, after the crop and the flips.
CHANGES: dict[Augmentation, Callable[[Tensor, Uniform], None]] = {
    "affine": _affine,
    "auto_augment": _auto_augment,
    "colour": _colour,
    "sharpness": _sharpness,
    "blur": _blur,
    "noise": _noise,
}
