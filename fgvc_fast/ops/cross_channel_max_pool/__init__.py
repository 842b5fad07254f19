"""The maximum over groups of consecutive channels."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from fgvc_fast.ops._backend import takes_reference
from fgvc_fast.ops._checks import check_count, check_maps
from fgvc_fast.ops._layout import dense, empty_maps, is_channels_last
from fgvc_fast.ops._registration import Context, differentiate, fused_op, save_tensors, saved_tensors
from fgvc_fast.ops.cross_channel_max_pool import reference

MAX_GROUP_SIZE = 16384  # a GPU program holds a whole group


def cross_channel_max_pool(x: Tensor, num_groups: int) -> Tensor:
    """The maximum of each group of consecutive channels, at every position.

    When `num_groups` does not divide C, the last ``C % num_groups`` groups get one more channel. Of tied maxima, the
    first channel gets the gradient.

    Args:
        x: [B, C, H, W].
        num_groups: K, at most C.

    Returns:
        [B, K, H, W] in the dtype and layout of `x`.
    """
    check_maps("x", x)
    check_groups("num_groups", num_groups, x.shape[1])
    if takes_reference("cross_channel_max_pool", x):
        return reference.cross_channel_max_pool(x, num_groups)
    return cross_channel_max_pool_forward(dense(x), num_groups)[0]


def group_sizes(channels: int, num_groups: int) -> list[int]:
    """How many channels each group of `cross_channel_max_pool` and `mutual_channel_loss` owns."""
    check_groups("num_groups", num_groups, channels)
    size, larger = divmod(channels, num_groups)
    return [size] * (num_groups - larger) + [size + 1] * larger


def check_groups(name: str, groups: int, channels: int) -> None:
    if isinstance(groups, (int, Integral)) and groups > channels:
        raise ValueError(f"each group needs a channel, got {name}={groups} for {channels} channels")
    check_count(name, groups, -(-channels // MAX_GROUP_SIZE), channels)


def empty_winners(x: Tensor, groups: int) -> Tensor:
    """[B, K, H, W]: which member of each group holds the maximum."""
    dtype = torch.uint8 if x.shape[1] <= 256 * groups else torch.int16
    return empty_maps(x, groups, is_channels_last(x), dtype)


@fused_op()
def cross_channel_max_pool_forward(x: Tensor, num_groups: int) -> tuple[Tensor, Tensor]:
    return empty_maps(x, num_groups, is_channels_last(x)), empty_winners(x, num_groups)


@fused_op()
def cross_channel_max_pool_backward(grad: Tensor, winners: Tensor, channels: int, channels_last: bool) -> Tensor:
    return empty_maps(grad, channels, channels_last)


def _save(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.channels, ctx.channels_last = inputs[0].shape[1], is_channels_last(inputs[0])
    save_tensors(ctx, output[1])


def _backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None]:
    grad, (winners,) = dense(grad, ctx.channels_last), saved_tensors(ctx)
    return cross_channel_max_pool_backward(grad, winners, ctx.channels, ctx.channels_last), None


differentiate(cross_channel_max_pool_forward, _save, _backward)
