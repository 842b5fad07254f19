"""One-squeeze multi-excitation with multi-attention multi-class constraints (Sun et al., 2018)."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast.models.backbones import ConvBackbone
from fgvc_fast.models.base import Model, Objective, Spec, Step
from fgvc_fast.models.evidence import Branches
from fgvc_fast.models.registry import register
from fgvc_fast.models.se import GateOptions
from fgvc_fast.nn import MultiExcitation, NPairLoss
from fgvc_fast.nn.losses import Metric
from fgvc_fast.validation import check_range


@dataclass(frozen=True)
class OSMEOptions(GateOptions):
    branches: int = 2
    width: int = 1024
    grid: int | Literal["full"] = 1  # each gated map is average-pooled to grid x grid before its linear layer
    mamc_weight: float = 0.5  # 0 is OSME alone
    metric: Metric = "cosine"
    include_self: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(1, branches=self.branches, width=self.width, grid=None if self.grid == "full" else self.grid)
        check_range(0, mamc_weight=self.mamc_weight)


@register("osme_mamc")
class OSME(Model[OSMEOptions]):
    """Several gates on the last map, each with its own embedding; their sum is classified."""

    options_type = OSMEOptions

    def __init__(self, spec: Spec, options: OSMEOptions) -> None:
        super().__init__(spec, options)
        self.backbone = ConvBackbone(spec.backbone)
        (channels,) = self.backbone.channels
        self.grid = self.backbone.grid if options.grid == "full" else options.grid
        pool: Literal["avg"] | None = "avg" if self.grid == 1 else None
        self.gates = MultiExcitation(channels, options.branches, reduction=options.reduction, pool=pool)
        self.embeddings = nn.ModuleList(
            nn.Linear(channels * self.grid**2, options.width) for _ in range(options.branches)
        )
        self.by_branch = Branches(options.branches)
        self.classifier = nn.Linear(options.width, spec.num_classes)

    def embed(self, images: Tensor) -> Tensor:
        """One feature per branch: [B, branches, width]."""
        branches = self.gates(self.backbone(images)[0]).unbind(1)
        if self.grid > 1:
            branches = [F.adaptive_avg_pool2d(branch, self.grid).flatten(1) for branch in branches]
        return torch.stack([embed(branch) for embed, branch in zip(self.embeddings, branches, strict=True)], 1)

    def features(self, images: Tensor) -> Tensor:
        return self.by_branch(self.embed(images)).sum(1)

    def objective(self) -> Objective["OSME"]:
        return MAMCObjective(self) if self.options.mamc_weight else Objective(self)


class MAMCObjective(Objective[OSME]):
    """Cross-entropy plus the N-pair constraints, on batches of same-class pairs."""

    def __init__(self, model: OSME) -> None:
        super().__init__(model)
        self.images_per_class = 2
        self.npair = NPairLoss(model.options.metric, include_self=model.options.include_self)

    def forward(self, images: Tensor, targets: Tensor) -> Step:
        features = self.model.embed(images)
        logits = self.model.classifier(features.sum(1))
        mamc = self.model.options.mamc_weight * self.npair(features, targets)
        return Step.of(logits, cross_entropy=self.cross_entropy(logits, targets), mamc=mamc)
