"""Two launches forward and one backward; each direction fetches `x` from memory once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fgvc_fast.ops._tiles import (
    MAP_TILE,
    cdiv,
    load_float,
    load_tile,
    map_offsets,
    map_tile,
    map_tiling,
    power_of_two,
    split_index,
    store_tile,
)
from fgvc_fast.ops.cross_channel_max_pool.gpu import (
    group_channels,
    group_max,
    group_size,
    group_tiling,
    load_groups,
    membership,
)


def mutual_channel_loss_forward(
    x: Tensor,
    target: Tensor,
    mask: Tensor | None,
    num_classes: int,
    discriminality: Tensor,
    diversity: Tensor,
    masked_winners: Tensor,
    softmax_winners: Tensor,
    log_norms: Tensor,
    shares: Tensor,
    grad_logits: Tensor,
) -> None:
    batch = x.shape[0]
    logits, shortfalls = torch.empty_like(grad_logits), torch.empty_like(grad_logits)
    tiling = group_tiling(x, num_classes, rows=64, warps=8)  # it holds several tiles, and 4 warps would spill
    _pool_groups[(batch * cdiv(num_classes, tiling["BLOCK_K"]),)](
        x, mask, masked_winners, softmax_winners, log_norms, shares, logits, shortfalls, **tiling
    )
    block_k = power_of_two(num_classes)
    _reduce_losses[(1,)](
        logits, shortfalls, target, discriminality, diversity, grad_logits, batch,
        num_classes, max(2 * MAP_TILE // block_k, 1), block_k, num_warps=16,
    )  # fmt: skip


def mutual_channel_loss_backward(*arguments: Any) -> None:
    *_, grad_logits, grad_x = arguments
    tiling = map_tiling(grad_x)
    _spread_losses[tiling.sweeping](*arguments, *grad_logits.shape, **tiling.constants)


@triton.jit
def _pool_groups(
    x: tl.tensor, channel_mask: tl.tensor, masked_winners: tl.tensor, softmax_winners: tl.tensor, log_norms: tl.tensor,
    shares: tl.tensor, logits: tl.tensor, shortfalls: tl.tensor, K: tl.constexpr, C: tl.constexpr, S: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, MEMBERS: tl.constexpr, WINDOW: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    image, k = split_index(tl.program_id(0), K, BLOCK_K)
    c, exists = group_channels(k, K, C, MEMBERS)
    x += image * C * S
    kept = tl.full(c.shape, 1, tl.float32) if channel_mask is None else load_float(channel_mask + c, exists)

    # First pass: the masked maximum, and each channel's running softmax normaliser.
    logit_sums = tl.zeros((BLOCK_K, BLOCK_S), tl.float32)
    peaks = tl.full((MEMBERS, BLOCK_K, BLOCK_S), -3.4e38, tl.float32)
    sums = tl.zeros((MEMBERS, BLOCK_K, BLOCK_S), tl.float32)
    for start in range(0, S, BLOCK_S):
        s = start + tl.arange(0, BLOCK_S)
        tile, mask = load_groups(x, k, s, K, C, S, CHANNELS_LAST, MEMBERS, WINDOW)
        offsets, inside = map_tile(k, s, K, S, CHANNELS_LAST)
        best, winner = group_max(tile * kept[:, :, None], mask)
        tl.store(masked_winners + image * K * S + offsets, winner, mask=inside)
        logit_sums += tl.where(inside, best, 0.0)
        rise = tl.where(mask, tile - peaks, float("-inf"))
        decay = tl.exp(-tl.abs(rise))
        sums, peaks = tl.where(rise > 0, sums * decay + 1, sums + decay), tl.where(rise > 0, tile, peaks)
    tl.store(logits + image * K + k, tl.sum(logit_sums, 1) / S, mask=k < K)
    peak = tl.max(peaks, 2)
    log_sum = tl.log(tl.sum(sums * tl.exp(peaks - peak[:, :, None]), 2))
    tl.store(log_norms + 2 * image * C + c, peak, mask=exists)
    tl.store(log_norms + (2 * image + 1) * C + c, log_sum, mask=exists)

    # Second pass, from the cache. The softmaxes' logarithms have the same winner, which saves most exponentials.
    won = tl.zeros((MEMBERS, BLOCK_K, BLOCK_S), tl.float32)
    for start in range(0, S, BLOCK_S):
        s = start + tl.arange(0, BLOCK_S)
        tile, mask = load_groups(x, k, s, K, C, S, CHANNELS_LAST, MEMBERS, WINDOW)
        offsets, inside = map_tile(k, s, K, S, CHANNELS_LAST)
        best, winner = group_max(tile - peak[:, :, None] - log_sum[:, :, None], mask)
        tl.store(softmax_winners + image * K * S + offsets, winner, mask=inside)
        won += tl.where(winner[None, :, :] == tl.arange(0, MEMBERS)[:, None, None], tl.exp(best)[None, :, :], 0.0)
    share = tl.sum(won, 2)
    tl.store(shares + image * C + c, share, mask=exists)
    tl.store(shortfalls + image * K + k, 1 - tl.sum(share, 0) / group_size(k, K, C), mask=k < K)


@triton.jit(do_not_specialize=["batch"])
def _reduce_losses(
    logits: tl.tensor, shortfalls: tl.tensor, target: tl.tensor, discriminality: tl.tensor, diversity: tl.tensor,
    grad_logits: tl.tensor, batch: tl.tensor, K: tl.constexpr, BLOCK_B: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    k = tl.arange(0, BLOCK_K)
    entropies, shortfall = tl.zeros((BLOCK_B,), tl.float32), tl.zeros((BLOCK_B,), tl.float32)
    for start in range(0, batch, BLOCK_B):
        b = start + tl.arange(0, BLOCK_B)
        label = tl.load(target + b, mask=b < batch, other=0)
        is_label = k[None, :] == label[:, None]
        row = tl.where(k[None, :] < K, load_tile(logits, b, k, batch, K), float("-inf"))
        row -= tl.max(row, 1)[:, None]
        log_norm = tl.where((label >= 0) & (label < K), tl.log(tl.sum(tl.exp(row), 1)), float("nan"))
        entropies += tl.where(b < batch, log_norm - tl.sum(tl.where(is_label, row, 0.0), 1), 0.0)
        store_tile(grad_logits, b, k, batch, K, (tl.exp(row - log_norm[:, None]) - is_label.to(tl.float32)) / batch)
        shortfall += tl.sum(load_tile(shortfalls, b, k, batch, K), 1)
    tl.store(discriminality, tl.sum(entropies, 0) / batch)
    tl.store(diversity, tl.sum(shortfall, 0) / batch / K)


@triton.jit(do_not_specialize=["batch"])
def _spread_losses(
    grad_discriminality: tl.tensor, grad_diversity: tl.tensor, x: tl.tensor, channel_mask: tl.tensor,
    masked_winners: tl.tensor, softmax_winners: tl.tensor, log_norms: tl.tensor, shares: tl.tensor,
    grad_logits: tl.tensor, grad_x: tl.tensor, batch: tl.tensor, K: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    rest, s = split_index(tl.program_id(0), S, BLOCK_S)
    image, c = split_index(rest, C, BLOCK_C)
    offsets, mask = map_tile(c, s, C, S, CHANNELS_LAST)
    k, member = membership(c, K, C)
    pooled = image * K * S + map_offsets(k[:, None], s[None, :], K, S, CHANNELS_LAST)

    of_win = tl.load(grad_discriminality) / S * load_float(grad_logits + image * K + k, c < C)
    if channel_mask is not None:
        of_win *= load_float(channel_mask + c, c < C)
    result = tl.where(tl.load(masked_winners + pooled, mask=mask, other=0) == member[:, None], of_win[:, None], 0.0)

    of_coverage = -tl.load(grad_diversity) / batch / K / group_size(k, K, C)
    log_norms += 2 * image * C
    peak, log_sum = load_float(log_norms + c, c < C), load_float(log_norms + C + c, c < C)
    share = load_float(shares + image * C + c, c < C)
    softmax = tl.exp(load_float(x + image * C * S + offsets, mask) - peak[:, None] - log_sum[:, None])
    wins = (tl.load(softmax_winners + pooled, mask=mask, other=0) == member[:, None]).to(tl.float32)
    result += of_coverage[:, None] * softmax * (wins - share[:, None])
    tl.store(grad_x + image * C * S + offsets, result, mask=mask)
