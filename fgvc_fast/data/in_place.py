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

_RAMP = torch.arange(256, dtype=torch.uint8, device="cpu")  # a pointwise adjustment turns it into its own table


def _run(name: str, *arguments: Any) -> None:
    launch(__name__, f"adjust_{name}", arguments[0], arguments)


def _pointwise(adjust: Callable[..., Tensor], pixels: Tensor, chosen: Tensor, *parameters: Tensor) -> None:
    tables = adjust(_RAMP.expand(len(chosen), 3, 1, 256), *parameters)
    _run("look_up", pixels, chosen, tables.contiguous())


def _blur(pixels: Tensor, chosen: Tensor, sigma: Tensor) -> None:
    _run("blur", pixels, chosen, *adjustments.blur_weights(sigma))


def _noise(pixels: Tensor, chosen: Tensor, pattern: Tensor) -> None:
    _run("noise", pixels, chosen, pattern, adjustments.noise_patterns(pixels[0].numel(), pixels.device))


_POINTWISE = (adjustments.brightness, adjustments.posterize, adjustments.solarize, torch.bitwise_not)

# By their references.
KERNELS: dict[Callable[..., Tensor], Callable[..., None]] = {
    **{adjust: partial(_pointwise, adjust) for adjust in _POINTWISE},
    adjustments.autocontrast: lambda *arguments: _run("levels", *arguments, False),
    adjustments.equalize: lambda *arguments: _run("levels", *arguments, True),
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
