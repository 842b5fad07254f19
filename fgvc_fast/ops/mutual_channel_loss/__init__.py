"""The two terms of the mutual-channel loss."""

from typing import Any

import torch
from torch import Tensor

from fgvc_fast.ops._backend import takes_reference
from fgvc_fast.ops._checks import INTEGERS, NUMBERS, check_maps, check_tensor
from fgvc_fast.ops._layout import dense
from fgvc_fast.ops._registration import Context, differentiate, empty_float, fused_op, save_tensors, saved_tensors
from fgvc_fast.ops.cross_channel_max_pool import check_groups, empty_winners
from fgvc_fast.ops.mutual_channel_loss import reference


def mutual_channel_loss(
    x: Tensor, target: Tensor, num_classes: int, *, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """MC-Loss (Chang et al., 2020). Class k owns the ξₖ channels of group k of `cross_channel_max_pool`.

    Discriminality is the cross-entropy of the logits gₖ = mean over positions of the group's maximum of mask ⊙ x.
    Diversity is the mean of 1 − hₖ/ξₖ, where hₖ sums over positions the group's maximum of each channel's spatial
    softmax. Of tied maxima, the first channel gets the gradient.

    Args:
        x: [B, C, H, W], with C ≥ `num_classes`.
        target: [B] class indices. One out of range raises on the CPU and gives a NaN discriminality on a GPU.
        num_classes: K.
        mask: [C] of zeros and ones, for the discriminality only. It gets no gradient.

    Returns:
        ``(discriminality, diversity)``: float32 scalars, both to be minimised.
    """
    check_maps("x", x)
    check_tensor("target", target, (x.shape[0],), INTEGERS, beside=x)
    check_groups("num_classes", num_classes, x.shape[1])
    if mask is not None:
        check_tensor("mask", mask, (x.shape[1],), (*NUMBERS, torch.bool), beside=x)
        mask = mask.detach().float().contiguous()
    target = target.long().contiguous()
    if takes_reference("mutual_channel_loss", x):
        return reference.mutual_channel_loss(x, target, num_classes, mask=mask)
    return mutual_channel_loss_forward(dense(x), target, mask, num_classes)[:2]


@fused_op()
def mutual_channel_loss_forward(
    x: Tensor, target: Tensor, mask: Tensor | None, num_classes: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    batch, channels = x.shape[:2]
    masked_winners, softmax_winners = empty_winners(x, num_classes), empty_winners(x, num_classes)
    log_norms = empty_float(x, batch, 2, channels)  # each channel's peak and the rest of its log-sum-exp
    shares = empty_float(x, batch, channels)  # each channel's part of its group's h
    grad_logits = empty_float(x, batch, num_classes)  # of the discriminality
    return empty_float(x), empty_float(x), masked_winners, softmax_winners, log_norms, shares, grad_logits


@fused_op()
def mutual_channel_loss_backward(
    grad_discriminality: Tensor,
    grad_diversity: Tensor,
    x: Tensor,
    mask: Tensor | None,
    masked_winners: Tensor,
    softmax_winners: Tensor,
    log_norms: Tensor,
    shares: Tensor,
    grad_logits: Tensor,
) -> Tensor:
    return torch.empty_like(x)


def _save(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    save_tensors(ctx, inputs[0], inputs[2], *output[2:])


def _backward(ctx: Context, *grads: Tensor | None) -> tuple[Tensor, None, None, None]:
    x, *rest = saved_tensors(ctx)
    terms = (empty_float(x).zero_() if grad is None else grad for grad in grads)
    return mutual_channel_loss_backward(*terms, x, *rest), None, None, None


differentiate(mutual_channel_loss_forward, _save, _backward, results=2)
