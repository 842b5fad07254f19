"""TransFG: a ViT on overlapping patches whose last block sees only the most attended ones (He et al., 2022)."""

from dataclasses import dataclass

from torch import Tensor, nn

from fgvc_fast.models.base import Model, Objective, Options, Spec, Step
from fgvc_fast.models.evidence import Evidence
from fgvc_fast.models.registry import register
from fgvc_fast.models.transformer import SelectiveTransformer
from fgvc_fast.nn import ContrastiveLoss
from fgvc_fast.validation import check_range


@dataclass(frozen=True)
class SelectionOptions(Options):
    """Options that TransFG and TRS-DeiT share."""

    selection: bool = True
    contrastive_weight: float = 1.0
    margin: float = 0.4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(0, contrastive_weight=self.contrastive_weight)
        check_range(-1, 1, margin=self.margin)


@dataclass(frozen=True)
class TransFGOptions(SelectionOptions):
    overlap: float = 0.25  # of neighbouring patches: 16-pixel patches lie 12 pixels apart
    dropout: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(0, 0.9, overlap=self.overlap, dropout=self.dropout)


@register("transfg")
class TransFG(Model[TransFGOptions]):
    """A linear classifier on the class token."""

    default_backbone = "vit_base_patch16_224.orig_in21k"
    options_type = TransFGOptions
    backbone: SelectiveTransformer

    def __init__(self, spec: Spec, options: TransFGOptions) -> None:
        super().__init__(spec, options)
        self.backbone = SelectiveTransformer(
            spec.backbone,
            distilled=False,
            select=options.selection,
            residual=0.0,
            stride=1 - options.overlap,
            bicubic=False,
            dropout=options.dropout,
        )
        self.classifier = nn.Linear(self.backbone.width, spec.num_classes)

    def features(self, images: Tensor) -> Tensor:
        return self.backbone(images)[:, 0]

    def evidence(self, images: Tensor, targets: Tensor) -> Evidence:
        return self.backbone.evidence(images)

    def regions(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The boxes [B, heads, 4] that a prediction uses, and all boxes [N, 4] that it could have used."""
        return self.backbone.regions(images)

    def objective(self) -> "TransFGObjective":
        return TransFGObjective(self)


class TransFGObjective(Objective[TransFG]):
    """Cross-entropy plus the contrastive loss on the class token."""

    def __init__(self, model: TransFG) -> None:
        super().__init__(model)
        self.contrastive = ContrastiveLoss(model.options.margin)

    def forward(self, images: Tensor, targets: Tensor) -> Step:
        token = self.model.features(images)
        logits = self.model.classifier(token)
        contrastive = self.model.options.contrastive_weight * self.contrastive(token, targets)
        return Step.of(logits, cross_entropy=self.cross_entropy(logits, targets), contrastive=contrastive)
