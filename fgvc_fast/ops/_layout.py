"""The two memory layouts in which kernels read [B, C, H, W] maps."""

import torch
from torch import Tensor


def is_channels_last(maps: Tensor) -> bool:
    return maps.stride(1) == 1 and maps.shape[1] > 1


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def dense(maps: Tensor, channels_last: bool | None = None) -> Tensor:
    """`maps` in the given layout, by default its nearest one; a copy only if it is not in it already."""
    if channels_last is None:
        channels_last = is_channels_last(maps)
    return maps.contiguous(memory_format=memory_format(channels_last))


def dense_stack(stack: Tensor, channels_last: bool) -> Tensor:
    """[B, N, C, H, W] with each [C, H, W] map dense in the given layout, whatever the two leading strides."""
    inner = stack.movedim(2, -1) if channels_last else stack
    if inner[0, 0].is_contiguous():
        return stack
    return inner.contiguous().movedim(-1, 2) if channels_last else inner.contiguous()


def empty_maps(like: Tensor, channels: int, channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    """Maps with the batch, height and width of `like`."""
    batch, _, height, width = like.shape
    return torch.empty(
        (batch, channels, height, width),
        dtype=dtype or like.dtype,
        device=like.device,
        memory_format=memory_format(channels_last),
    )


def empty_channels_last(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last)


def empty_stack(like: Tensor, shape: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
    """With its axes stored in `order`. Not a permuted view, which autograd would forbid changing in place."""
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)
