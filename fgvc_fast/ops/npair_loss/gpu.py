"""One launch for a batch of the paper's size, and three for a larger one. The backward pass is the distances' own."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fgvc_fast.ops._tiles import load_tile, not_below, power_of_two, store_tile
from fgvc_fast.ops.pairwise_distances.gpu import distance_tile, pairwise_distances_forward

SMALL = tl.constexpr(32)  # features that one program handles from start to end


def npair_loss_forward(
    features: Tensor,
    labels: Tensor,
    metric: str,
    include_self: bool,
    loss: Tensor,
    grad_distances: Tensor,
    distances: Tensor,
    squared_norms: Tensor,
) -> None:
    batch, branches, depth = features.shape
    count = batch * branches
    if count <= SMALL.value:
        _whole_loss[(1,)](
            features, labels, loss, grad_distances, distances, squared_norms, count, branches, include_self, depth,
            metric,
        )  # fmt: skip
        return
    pairwise_distances_forward(features, None, metric, distances, squared_norms)
    losses, block = torch.empty_like(squared_norms), power_of_two(count, low=512)
    _anchor_losses[(count,)](
        distances, labels, losses, grad_distances, count, branches, include_self, block, num_warps=min(block // 128, 16)
    )
    torch.sum(losses, 0, out=loss)


@triton.jit
def _constraint(similarity: tl.tensor, positives: tl.tensor, negatives: tl.tensor) -> Any:
    """Per anchor Σₚ softplus(logsumexpₙ sₙ − sₚ), and its gradient with respect to the distances, −s."""
    peak = tl.max(tl.where(negatives, similarity, float("-inf")), 1)[:, None]
    terms = tl.where(negatives, tl.exp(similarity - peak), 0.0)
    total = tl.sum(terms, 1)[:, None]
    margin = tl.where(positives, peak - similarity + tl.log(total), float("-inf"))
    decay = tl.exp(-tl.abs(margin))
    pull = tl.where(margin < 0, decay, 1.0) / (1 + decay)
    log1p = tl.where(decay < 0.01, decay * (1 - decay * (0.5 - decay / 3)), tl.log(1 + decay))
    push = tl.where(total == 0, 0.0, tl.sum(pull, 1)[:, None] / total)
    return tl.sum(not_below(margin, 0.0) + log1p, 1), pull - push * terms


@triton.jit
def _anchors(
    tile: tl.tensor, labels: tl.tensor, grad_distances: tl.tensor, i: tl.tensor, j: tl.tensor, count: tl.tensor,
    P: tl.constexpr, INCLUDE_SELF: tl.constexpr,
) -> Any:  # fmt: skip
    """The anchors' parts of the loss, from all their distances. Stores the gradient."""
    own, others = tl.load(labels + i // P, mask=i < count, other=0), tl.load(labels + j // P, mask=j < count, other=0)
    shared = (own[:, None] == others[None, :]).to(tl.int32) + (i[:, None] % P == j[None, :] % P).to(tl.int32)
    counts = (i[:, None] < count) & (j[None, :] < count)
    if not INCLUDE_SELF:
        counts &= i[:, None] != j[None, :]
    first, first_grad = _constraint(-tile, counts & (shared == 2), counts & (shared < 2))
    second, second_grad = _constraint(-tile, counts & (shared == 1), counts & (shared == 0))
    store_tile(grad_distances, i, j, count, count, (first_grad + second_grad) / count)
    return (first + second) / count


@triton.jit(do_not_specialize=["count"])
def _whole_loss(
    features: tl.tensor, labels: tl.tensor, loss: tl.tensor, grad_distances: tl.tensor, distances: tl.tensor,
    squared_norms: tl.tensor, count: tl.tensor,
    P: tl.constexpr, INCLUDE_SELF: tl.constexpr, D: tl.constexpr, METRIC: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.arange(0, SMALL)
    tile, squares, _ = distance_tile(features, features, i, i, count, count, D, METRIC, True)
    store_tile(distances, i, i, count, count, tile)
    tl.store(squared_norms + i, squares, mask=i < count)
    tl.store(loss, tl.sum(_anchors(tile, labels, grad_distances, i, i, count, P, INCLUDE_SELF), 0))


@triton.jit(do_not_specialize=["count"])
def _anchor_losses(
    distances: tl.tensor, labels: tl.tensor, losses: tl.tensor, grad_distances: tl.tensor, count: tl.tensor,
    P: tl.constexpr, INCLUDE_SELF: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i, j = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, BLOCK)
    tile = load_tile(distances, i, j, count, count)
    tl.store(losses + i, _anchors(tile, labels, grad_distances, i, j, count, P, INCLUDE_SELF))
