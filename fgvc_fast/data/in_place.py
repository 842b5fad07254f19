"""The adjustments as CPU kernels, which change the chosen images where they lie.

Each takes contiguous uint8 `pixels` [B, side, side, 3], the int64 indices `chosen` [N], and then the parameters of its
reference in `adjustments`, contiguous and with a row for each index.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fgvc_fast.data import adjustments
from fgvc_fast.ops._backend import takes_reference
from fgvc_fast.ops._registration import launch


def _run(name: str, *arguments: Any) -> None:
    launch(__name__, f"adjust_{name}", arguments[0], arguments)


def _look_up(pixels: Tensor, chosen: Tensor, tables: Tensor) -> None:
    _run("look_up", pixels, chosen, tables.contiguous())


def _count(pixels: Tensor, chosen: Tensor) -> Tensor:
    counts = chosen.new_empty(len(chosen), 3, 256)
    _run("count", pixels, chosen, counts)
    return counts


def _ramps(chosen: Tensor) -> Tensor:
    """[N, 3, 1, 256]: images of every value, which a pointwise adjustment turns into its tables."""
    return torch.arange(256, dtype=torch.uint8, device="cpu").expand(len(chosen), 3, 1, 256)


def _pointwise(adjust: Callable[..., Tensor], pixels: Tensor, chosen: Tensor, *parameters: Tensor) -> None:
    _look_up(pixels, chosen, adjust(_ramps(chosen), *parameters))


def _autocontrast(pixels: Tensor, chosen: Tensor) -> None:
    # With the commonest value in place of absent ones, a ramp has its channel's range.
    counts = _count(pixels, chosen)[:, :, None]
    ramps = _ramps(chosen).where(counts > 0, counts.argmax(3, keepdim=True))
    _look_up(pixels, chosen, adjustments.autocontrast(ramps))


def _equalize(pixels: Tensor, chosen: Tensor) -> None:
    _look_up(pixels, chosen, adjustments.equalizing_tables(_count(pixels, chosen)))


def _blur(pixels: Tensor, chosen: Tensor, sigma: Tensor) -> None:
    _run("blur", pixels, chosen, *adjustments.blur_weights(sigma))


def _noise(pixels: Tensor, chosen: Tensor, pattern: Tensor) -> None:
    _run("noise", pixels, chosen, pattern, adjustments.noise_patterns(pixels[0].numel(), pixels.device))


_POINTWISE = (adjustments.brightness, adjustments.posterize, adjustments.solarize, torch.bitwise_not)

# By their references.
KERNELS: dict[Callable[..., Tensor], Callable[..., None]] = {
    **{adjust: partial(_pointwise, adjust) for adjust in _POINTWISE},
    adjustments.autocontrast: _autocontrast,
    adjustments.equalize: _equalize,
    adjustments.saturation: lambda *arguments: _run("blend", *arguments, False),
    adjustments.contrast: lambda *arguments: _run("blend", *arguments, True),
    adjustments.sharpness: partial(_run, "sharpness"),
    adjustments.blur: _blur,
    adjustments.noise: _noise,
    adjustments.warp_nearest: lambda *arguments: _run("warp", *arguments, False),
    adjustments.warp_bilinear: lambda *arguments: _run("warp", *arguments, True),
}


def suits(pixels: Tensor) -> bool:
    """Whether the kernels can take these pixels, and the back end allows them."""
    fits = pixels.dtype is torch.uint8 and pixels.shape[2:] == (pixels.shape[1], 3) and pixels.is_contiguous()
    return fits and pixels.is_cpu and not takes_reference("adjustments", pixels)
