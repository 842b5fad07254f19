"""Argument checks. Every message quotes the offending value."""

from numbers import Integral

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
NUMBERS = FLOATS + INTEGERS


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: tuple[int | str, ...],
    dtypes: tuple[torch.dtype, ...] = FLOATS,
    *,
    beside: Tensor | None = None,
) -> None:
    """Require `shape`, where a string names a free size, one of `dtypes`, and the device of `beside`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    sizes = tensor.shape
    fits = len(sizes) == len(shape)
    for axis, wanted in enumerate(shape):
        fits = fits and (isinstance(wanted, str) or sizes[axis] == wanted)
    if not fits:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(sizes)}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have one of the dtypes {list(dtypes)}, got {tensor.dtype}")
    if beside is not None and tensor.device != beside.device:
        raise ValueError(f"{name} must be on {beside.device} like the first input, got {tensor.device}")


def check_maps(name: str, maps: Tensor) -> None:
    """Require floating-point [B, C, H, W] where only the batch may be empty."""
    check_tensor(name, maps, ("B", "C", "H", "W"))
    _, channels, height, width = maps.shape
    if channels * height * width == 0:
        raise ValueError(f"{name} must have at least one channel and position, got {list(maps.shape)}")


def check_count(name: str, value: int, low: int, high: int) -> None:
    if not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be between {low} and {high}, got {value}")


def check_fraction(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value
