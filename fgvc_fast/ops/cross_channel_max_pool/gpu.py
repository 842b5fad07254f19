"""The kernels, and the handling of channel groups that `mutual_channel_loss` shares."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fgvc_fast.ops._layout import is_channels_last
from fgvc_fast.ops._tiles import MAP_TILE, cdiv, map_offsets, map_tile, map_tiling, power_of_two, split_index

ALIGNMENT = tl.constexpr(8)  # channels in the widest vector load


def cross_channel_max_pool_forward(x: Tensor, num_groups: int, out: Tensor, winners: Tensor) -> None:
    tiling = group_tiling(x, num_groups, rows=128 if is_channels_last(x) else 16)
    programs = x.shape[0] * cdiv(num_groups, tiling["BLOCK_K"]) * cdiv(tiling["S"], tiling["BLOCK_S"])
    _pool[(programs,)](x, out, winners, **tiling)


def cross_channel_max_pool_backward(
    grad: Tensor, winners: Tensor, channels: int, channels_last: bool, grad_x: Tensor
) -> None:
    tiling = map_tiling(grad_x)
    _route[tiling.sweeping](grad, winners, grad_x, grad.shape[1], **tiling.constants)


def group_tiling(x: Tensor, groups: int, rows: int, warps: int = 4) -> dict[str, Any]:
    """Constants for tiles of [members, groups, positions] with about `rows` channels."""
    _, channels, height, width = x.shape
    largest = cdiv(channels, groups)
    members = power_of_two(largest)
    # At least 17 blocks of groups, so that a program per block fills a GPU at batch 8.
    block_k = power_of_two(cdiv(groups, 34), high=max(rows // members, 1))
    block_s = power_of_two(height * width, high=max(MAP_TILE // (members * block_k), 1))
    windowed = is_channels_last(x) and members <= 256
    return {
        "K": groups,
        "C": channels,
        "S": height * width,
        "CHANNELS_LAST": is_channels_last(x),
        "MEMBERS": members,
        "WINDOW": power_of_two(block_k * largest + ALIGNMENT.value - 1) if windowed else 0,
        "BLOCK_K": block_k,
        "BLOCK_S": block_s,
        "num_warps": warps if members <= MAP_TILE else 16,
    }


@triton.jit
def group_start(k: tl.tensor, K: tl.constexpr, C: tl.constexpr) -> Any:
    return k * (C // K) + tl.maximum(k - (K - C % K), 0)


@triton.jit
def group_size(k: tl.tensor, K: tl.constexpr, C: tl.constexpr) -> Any:
    return C // K + (k >= K - C % K).to(tl.int32)


@triton.jit
def membership(c: tl.tensor, K: tl.constexpr, C: tl.constexpr) -> Any:
    """Each channel's group, and its place in it."""
    SMALLER: tl.constexpr = K - C % K
    k = tl.where(c < SMALLER * (C // K), c // (C // K), (c + SMALLER) // (C // K + 1))
    return k, c - group_start(k, K, C)


@triton.jit
def group_channels(k: tl.tensor, K: tl.constexpr, C: tl.constexpr, MEMBERS: tl.constexpr) -> Any:
    """The channels [members, groups] of the groups `k`, and which of them exist."""
    member = tl.arange(0, MEMBERS)[:, None]
    return group_start(k, K, C)[None, :] + member, (member < group_size(k, K, C)[None, :]) & (k[None, :] < K)


@triton.jit
def load_groups(
    image: tl.tensor, k: tl.tensor, s: tl.tensor, K: tl.constexpr, C: tl.constexpr, S: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, MEMBERS: tl.constexpr, WINDOW: tl.constexpr,
) -> Any:  # fmt: skip
    """The float32 tile [members, groups, positions], and the mask outside which its values are unspecified."""
    c, exists = group_channels(k, K, C, MEMBERS)
    mask = exists[:, :, None] & (s < S)[None, None, :]
    if WINDOW == 0:
        tile = tl.load(image + map_offsets(c[:, :, None], s[None, None, :], C, S, CHANNELS_LAST), mask=mask, other=0)
    else:
        # Groups start at any channel. An aligned window around them loads as vectors, and is regrouped on the chip.
        first = group_start(tl.min(k, 0), K, C) // ALIGNMENT * ALIGNMENT
        last = (group_start(tl.max(k, 0) + 1, K, C) + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
        nearby = first + tl.arange(0, WINDOW)
        offsets, inside = map_tile(nearby, s, C, S, CHANNELS_LAST)
        window = tl.load(image + offsets, mask=inside & (nearby < last)[:, None], other=0)
        ROWS: tl.constexpr = MEMBERS * k.shape[0]
        index = tl.broadcast_to(tl.reshape(tl.where(exists, c - first, 0), (ROWS, 1)), (ROWS, s.shape[0]))
        tile = tl.reshape(tl.gather(window, index, 0), mask.shape)
    return tile.to(tl.float32), mask


@triton.jit
def group_max(tile: tl.tensor, mask: tl.tensor) -> Any:
    """The maximum over the members and which holds it, as torch.max gives them: the first NaN, or first of equals."""
    MEMBERS: tl.constexpr = tile.shape[0]
    member = tl.arange(0, MEMBERS)[:, None, None]
    is_nan = mask & (tile != tile)
    tile = tl.where(mask & ~is_nan, tile, float("-inf"))
    best = tl.max(tile, 0)
    first = tl.min(tl.where(is_nan, member - MEMBERS, tl.where(tile == best[None, :, :], member, MEMBERS)), 0)
    return tl.where(first < 0, float("nan"), best), tl.where(first < 0, first + MEMBERS, first)


@triton.jit
def _pool(
    x: tl.tensor, out: tl.tensor, winners: tl.tensor, K: tl.constexpr, C: tl.constexpr, S: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, MEMBERS: tl.constexpr, WINDOW: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    rest, k = split_index(tl.program_id(0), K, BLOCK_K)
    image, s = split_index(rest, S, BLOCK_S)
    tile, mask = load_groups(x + image * C * S, k, s, K, C, S, CHANNELS_LAST, MEMBERS, WINDOW)
    best, winner = group_max(tile, mask)
    offsets, inside = map_tile(k, s, K, S, CHANNELS_LAST)
    tl.store(out + image * K * S + offsets, best, mask=inside)
    tl.store(winners + image * K * S + offsets, winner, mask=inside)


@triton.jit
def _route(
    grad: tl.tensor, winners: tl.tensor, grad_x: tl.tensor, K: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    rest, s = split_index(tl.program_id(0), S, BLOCK_S)
    image, c = split_index(rest, C, BLOCK_C)
    offsets, mask = map_tile(c, s, C, S, CHANNELS_LAST)
    k, member = membership(c, K, C)
    pooled = image * K * S + map_offsets(k[:, None], s[None, :], K, S, CHANNELS_LAST)
    wins = tl.load(winners + pooled, mask=mask, other=0) == member[:, None]
    upstream = tl.load(grad + pooled, mask=mask, other=0).to(tl.float32)
    tl.store(grad_x + image * C * S + offsets, tl.where(wins, upstream, 0.0), mask=mask)
