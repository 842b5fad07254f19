"""Complementary squeeze-and-excitation: a second gate works on what the first one suppressed."""

from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from fgvc_fast.models.backbones import ConvBackbone
from fgvc_fast.models.base import Model, Spec
from fgvc_fast.models.evidence import Branches
from fgvc_fast.models.fusion import StageFusion, global_pool
from fgvc_fast.models.registry import register
from fgvc_fast.models.se import GateOptions
from fgvc_fast.nn import MultiExcitation
from fgvc_fast.nn.attention import Pool
from fgvc_fast.validation import InputError


@dataclass(frozen=True)
class CSEOptions(GateOptions):
    stages: Literal[1, 2] = 2  # how many of the last stages are gated; one stage has nothing to fuse
    features: Literal["both", "main", "secondary"] = "both"
    complementary: bool = True  # off, the gates are independent, as in OSME
    fusion: bool = True
    combine: Literal["concat", "add"] = "concat"
    pooling: Literal["mixed", "avg", "max"] = "mixed"  # mixed: the maximum of the last stage, the mean of the others

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.combine == "add" and not (self.stages == 2 and self.fusion):
            raise InputError("combine=add sums both stages and their fusion, so it needs stages=2 and fusion=true")


@register("cse")
class CSE(Model[CSEOptions]):
    """Main and secondary features of the last two stages and of their fusion, pooled and concatenated."""

    options_type = CSEOptions

    def __init__(self, spec: Spec, options: CSEOptions) -> None:
        super().__init__(spec, options)
        self.backbone = ConvBackbone(spec.backbone, options.stages)
        channels = self.backbone.channels
        self.branches = {"both": (0, 1), "main": (0,), "secondary": (1,)}[options.features]
        self.by_branch = Branches([("main", "secondary")[branch] for branch in self.branches])
        self.pool: Pool = "max" if options.pooling == "max" else "avg"
        last_pool: Pool = "avg" if options.pooling == "avg" else "max"
        self.gates = nn.ModuleList(
            MultiExcitation(
                width,
                self.branches[-1] + 1,
                reduction=options.reduction,
                complementary=options.complementary,
                pool=last_pool if stage == options.stages else self.pool,
            )
            for stage, width in enumerate(channels, 1)
        )
        fused = options.fusion and options.stages == 2
        self.fusions = nn.ModuleList(StageFusion(*channels) for _ in self.branches if fused)
        concatenated = len(self.branches) * sum(channels) + len(self.fusions) * channels[0]
        self.classifier = nn.Linear(channels[0] if options.combine == "add" else concatenated, spec.num_classes)
        # Max-pooled features are large, so the usual random start adds noise that a short run never trains away.
        nn.init.normal_(self.classifier.weight, std=1e-3)

    def _fusion_inputs(self, stages: list[Tensor]) -> list[tuple[Any, Tensor, Tensor]]:
        """Each branch's fusion with its shallow and deep gated maps."""
        if not self.fusions:
            return []
        gates = cast(list[MultiExcitation], self.gates)
        shallow, deep = (gate.excite(x).unbind(1) for gate, x in zip(gates, stages, strict=True))
        return [(fuse, shallow[p], deep[p]) for fuse, p in zip(self.fusions, self.branches, strict=True)]

    def features(self, images: Tensor) -> Tensor:
        stages = self.backbone(images)
        inputs = self._fusion_inputs(stages)
        if self.options.combine == "add":
            sums = [fuse(shallow, deep, with_inputs=True) for fuse, shallow, deep in inputs]
            return global_pool(self.by_branch(torch.stack(sums, 1)).sum(1), self.pool)
        levels = [gate(x)[:, self.branches[0] :] for gate, x in zip(self.gates, stages, strict=True)]
        if inputs:
            levels.append(torch.stack([fuse(shallow, deep, pool=self.pool) for fuse, shallow, deep in inputs], 1))
        return torch.cat([self.by_branch(level).flatten(1) for level in levels], 1)
