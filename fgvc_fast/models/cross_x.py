"""Cross-X: gated parts inside the last blocks of two stages, tied by two regularisers (Luo et al., 2019)."""

from dataclasses import dataclass

import torch
from timm.models.resnet import Bottleneck
from torch import Tensor, nn

from fgvc_fast.models.backbones import ConvBackbone, ResidualBlock
from fgvc_fast.models.base import Model, Objective, Spec, Step
from fgvc_fast.models.evidence import Branches, Evidence, grad_cam
from fgvc_fast.models.fusion import StageFusion, global_pool
from fgvc_fast.models.registry import register
from fgvc_fast.models.se import GateOptions
from fgvc_fast.nn import CrossSemanticLoss, DistillationLoss, MultiExcitation
from fgvc_fast.nn.attention import Pool
from fgvc_fast.nn.blocks import branch_and_shortcut, stem
from fgvc_fast.validation import check_range


@dataclass(frozen=True)
class CrossXOptions(GateOptions):
    reduction: int = 256
    branches: int = 2
    fusion: bool = True
    shallow_pool: Pool = "max"
    c3s_weights: tuple[float, float, float] = (0.5, 0.25, 0.5)  # last stage, the one before it, their fusion
    cross_layer_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(1, branches=self.branches)
        check_range(0, cross_layer_weight=self.cross_layer_weight)
        for weight in self.c3s_weights:
            check_range(0, c3s_weights=weight)


class GatedBlock(nn.Module):
    """Runs a residual block and also returns its parts [B, branches, C, H, W], each with a gate on the branch."""

    def __init__(self, channels: int, options: CrossXOptions) -> None:
        super().__init__()
        self.gates = MultiExcitation(channels, options.branches, reduction=options.reduction)

    def forward(self, block: ResidualBlock, x: Tensor) -> tuple[Tensor, Tensor]:
        branch, shortcut = branch_and_shortcut(block, x)
        activation = block.act3 if isinstance(block, Bottleneck) else block.act2
        return activation(branch + shortcut), activation(self.gates(branch) + shortcut[:, None])


@register("cross_x")
class CrossX(Model[CrossXOptions]):
    """A classifier each for the parts of the last stage, the stage before and their fusion; the logits are summed."""

    options_type = CrossXOptions
    backbone: ConvBackbone

    def __init__(self, spec: Spec, options: CrossXOptions) -> None:
        super().__init__(spec, options)
        self.backbone = ConvBackbone(spec.backbone, 2)
        self.backbone.residual_stages()  # refuses other networks
        shallow, deep = self.backbone.channels
        self.gated = nn.ModuleList(GatedBlock(channels, options) for channels in (shallow, deep))
        self.fusions = nn.ModuleList(StageFusion(shallow, deep) for _ in range(options.branches) if options.fusion)
        self.by_branch = Branches(options.branches)
        widths = [deep, shallow, shallow] if options.fusion else [deep, shallow]
        self.classifiers = nn.ModuleList(nn.Linear(options.branches * width, spec.num_classes) for width in widths)

    def levels(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Each level's pooled parts [B, branches, C] and logits, the last stage first."""
        *early, shallow_stage, deep_stage = self.backbone.residual_stages()
        x, parts = stem(self.backbone.net, images), []
        for layer in early:
            x = layer(x)
        for (*blocks, last), gated in zip((shallow_stage, deep_stage), self.gated, strict=True):
            for block in blocks:
                x = block(x)
            x, stage_parts = gated(last, x)
            parts.append(stage_parts)
        shallow, deep = parts
        pooled = [global_pool(deep, "avg"), global_pool(shallow, self.options.shallow_pool)]
        if self.fusions:
            inputs = zip(self.fusions, shallow.unbind(1), deep.unbind(1), strict=True)
            pooled.append(torch.stack([fuse(s, d, pool="avg") for fuse, s, d in inputs], 1))
        pooled = [self.by_branch(level) for level in pooled]
        return pooled, [classify(level.flatten(1)) for classify, level in zip(self.classifiers, pooled, strict=True)]

    def features(self, images: Tensor) -> Tensor:
        return torch.cat([level.flatten(1) for level in self.levels(images)[0]], 1)

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack(self.levels(images)[1]).sum(0)

    def evidence(self, images: Tensor, targets: Tensor) -> Evidence:
        return grad_cam(self, images, targets, [self.gated[-1]])

    def objective(self) -> "CrossXObjective":
        return CrossXObjective(self)


class CrossXObjective(Objective[CrossX]):
    """Cross-entropy, C3S on every level, and the divergence of the other levels from the last stage."""

    def __init__(self, model: CrossX) -> None:
        super().__init__(model)
        self.c3s = CrossSemanticLoss()
        self.divergence = DistillationLoss(soft=True)

    def forward(self, images: Tensor, targets: Tensor) -> Step:
        options = self.model.options
        pooled, level_logits = self.model.levels(images)
        logits = torch.stack(level_logits).sum(0)
        c3s = [options.c3s_weights[level] * self.c3s(parts) for level, parts in enumerate(pooled)]
        divergences = [self.divergence(other, level_logits[0]) for other in level_logits[1:]]
        return Step.of(
            logits,
            cross_entropy=self.cross_entropy(logits, targets),
            c3s=torch.stack(c3s).sum(),
            cross_layer=options.cross_layer_weight * torch.stack(divergences).sum(),
        )
