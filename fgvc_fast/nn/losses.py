"""Losses. Each is computed in at least float32, with static shapes and no host synchronisation."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast import ops

Metric = Literal["euclidean", "cosine", "dot"]


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class PairwiseDistances(nn.Module):
    """[N, D] against itself or [M, D], to [N, M]: the squared distance, 1 - cosine, or minus the dot product."""

    def __init__(self, metric: Metric = "euclidean") -> None:
        super().__init__()
        self.metric = metric

    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        return ops.pairwise_distances(x, y, metric=self.metric)


class NPairLoss(nn.Module):
    """MAMC's three N-pair constraints on features [B, branches, D]. With one branch it is the plain N-pair loss."""

    def __init__(self, metric: Metric = "cosine", *, include_self: bool = False) -> None:
        super().__init__()
        self.metric = metric
        self.include_self = include_self

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        return ops.npair_loss(features, labels, metric=self.metric, include_self=self.include_self)


class MutualChannelLoss(nn.Module):
    """MC-Loss on a map [B, channels, H, W] in which each class owns a group of consecutive channels.

    Returns `(discriminality, diversity)`, both to be minimised. In training mode each call hides a random half of
    every group, rounded down, from the first term, unless `masked` is off.
    """

    group: Tensor
    kept: Tensor

    def __init__(self, channels: int, num_classes: int, *, masked: bool = True) -> None:
        super().__init__()
        sizes = ops.group_sizes(channels, num_classes)
        self.num_classes = num_classes
        self.masked = masked
        group = [label for label, size in enumerate(sizes) for _ in range(size)]
        kept = [place >= size // 2 for size in sizes for place in range(size)]
        self.register_buffer("group", torch.tensor(group), persistent=False)
        self.register_buffer("kept", torch.tensor(kept), persistent=False)

    def draw_mask(self) -> Tensor:
        """A random 0/1 mask [channels], drawn on the layer's device."""
        # Sorting by group, then by a random key, shuffles within every group at once.
        keys = self.group * 2**24 + torch.randint_like(self.group, 2**24)
        return self.kept[keys.argsort()].float()

    def forward(self, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        mask = self.draw_mask().to(x.device) if self.training and self.masked else None
        return ops.mutual_channel_loss(x, target, self.num_classes, mask=mask)


class RankingLoss(nn.Module):
    """Asks regions with a lower loss to score higher: NTS-Net's hinge or bprRPN's BPR, summed over pairs, per image.

    `scores`, `losses` and the optional boolean `valid` are [B, M]. No gradient reaches `losses`.
    """

    def __init__(self, kind: Literal["hinge", "bpr"] = "bpr") -> None:
        super().__init__()
        if kind not in ("hinge", "bpr"):
            raise ValueError(f"kind must be 'hinge' or 'bpr', got {kind!r}")
        self.kind = kind

    def forward(self, scores: Tensor, losses: Tensor, valid: Tensor | None = None) -> Tensor:
        scores = _widen(scores)
        better = losses[:, :, None] < losses[:, None]  # [B, i, j]
        if valid is not None:
            better = better & valid[:, :, None] & valid[:, None]
        lead = scores[:, :, None] - scores[:, None]
        penalty = F.relu(1 - lead) if self.kind == "hinge" else F.softplus(-lead)
        return penalty.where(better, 0).sum() / len(scores)


class ContrastiveLoss(nn.Module):
    """TransFG's loss on [B, D]: the mean over all pairs of 1 - cos within a class, and cos above `margin` between."""

    def __init__(self, margin: float = 0.4) -> None:
        super().__init__()
        self.margin = margin

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        distances = ops.pairwise_distances(_widen(features), metric="cosine")
        return distances.where(labels[:, None] == labels, F.relu(1 - self.margin - distances)).mean()


class CrossSemanticLoss(nn.Module):
    """Cross-X's C3S on features [B, branches, D]: each branch agrees across images and differs from the others."""

    def forward(self, features: Tensor) -> Tensor:
        means = F.normalize(_widen(features), dim=2).mean(0)
        products = (means[:, None] * means).sum(2)  # not a matmul, which autocast would round
        return (1 - products.diagonal()).sum() + products.triu(1).sum()


class DistillationLoss(nn.Module):
    """Cross-entropy with the teacher's top class, or with `soft` the scaled KL divergence from its distribution."""

    def __init__(self, *, soft: bool = False, temperature: float = 1.0) -> None:
        super().__init__()
        self.soft = soft
        self.temperature = temperature

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        if not self.soft:
            return F.cross_entropy(_widen(student), teacher.argmax(1))
        student, teacher = ((_widen(logits) / self.temperature).log_softmax(1) for logits in (student, teacher))
        return self.temperature**2 * F.kl_div(student, teacher, reduction="batchmean", log_target=True)
