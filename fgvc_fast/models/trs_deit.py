"""TRS-DeiT: a DeiT that selects target regions for its last block and learns from a fine-grained teacher."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast.models.base import Model, Objective, Spec, Step
from fgvc_fast.models.evidence import Evidence
from fgvc_fast.models.registry import register
from fgvc_fast.models.saved import load
from fgvc_fast.models.transfg import SelectionOptions
from fgvc_fast.models.transformer import SelectiveTransformer
from fgvc_fast.nn import ContrastiveLoss, DistillationLoss
from fgvc_fast.validation import InputError, check_range


@dataclass(frozen=True)
class TRSOptions(SelectionOptions):
    teacher: Path | None = None  # any saved model of the same classes
    distillation: Literal["hard", "soft"] = "hard"
    alpha: float = 0.5  # the distillation head's share of the classification loss
    temperature: float = 1.0
    drop_path: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(0.01, 0.99, alpha=self.alpha)  # both heads vote in a prediction, so both must learn
        check_range(0.01, temperature=self.temperature)
        check_range(0, 0.9, drop_path=self.drop_path)


@register("trs_deit")
class TRSDeiT(Model[TRSOptions]):
    """A classifier each on the class and distillation tokens; a prediction averages them."""

    default_backbone = "deit_base_distilled_patch16_384.fb_in1k"
    options_type = TRSOptions
    backbone: SelectiveTransformer

    def __init__(self, spec: Spec, options: TRSOptions) -> None:
        super().__init__(spec, options)
        self.backbone = SelectiveTransformer(
            spec.backbone,
            distilled=True,
            select=options.selection,
            residual=0.5,
            bicubic=True,
            drop_path=options.drop_path,
        )
        self.classifier = nn.Linear(self.backbone.width, spec.num_classes)
        self.distillation_classifier = nn.Linear(self.backbone.width, spec.num_classes)

    def heads(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The class token, its logits and the distillation token's logits."""
        token, distillation_token = self.backbone(images).unbind(1)
        return token, self.classifier(token), self.distillation_classifier(distillation_token)

    def features(self, images: Tensor) -> Tensor:
        return self.backbone(images).flatten(1)

    def forward(self, images: Tensor) -> Tensor:
        _, class_logits, distillation_logits = self.heads(images)
        return (class_logits + distillation_logits) / 2

    def evidence(self, images: Tensor, targets: Tensor) -> Evidence:
        return self.backbone.evidence(images)

    def regions(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The boxes [B, heads, 4] that a prediction uses, and all boxes [N, 4] that it could have used."""
        return self.backbone.regions(images)

    def objective(self) -> "TRSObjective":
        return TRSObjective(self)


class Teacher(nn.Module):
    """A frozen saved model that sees the student's crops at its own size and normalisation."""

    order: Tensor

    def __init__(self, path: Path, student: Model[Any]) -> None:
        super().__init__()
        self.model = load(path).requires_grad_(False)
        if sorted(self.model.classes) != sorted(student.classes):
            odd = min(set(self.model.classes) ^ set(student.classes), default=None)
            raise InputError(f"teacher {path} has other classes than the student: only one of them has {odd!r}")
        label_of = {name: label for label, name in enumerate(self.model.classes)}
        self.register_buffer("order", torch.tensor([label_of[name] for name in student.classes]), persistent=False)
        self.student_normalize = student.preprocessing.normalizer()
        self.normalize = self.model.preprocessing.normalizer()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        pixels, size = self.student_normalize.undo(images), self.model.preprocessing.image_size
        if pixels.shape[2:] != (size, size):
            pixels = F.interpolate(pixels, (size, size), mode="bilinear", antialias=True)
        return self.model(self.normalize(pixels)).index_select(1, self.order)


class TRSObjective(Objective[TRSDeiT]):
    """Labels and the contrastive loss train the class token; the teacher trains the distillation token."""

    def __init__(self, model: TRSDeiT) -> None:
        super().__init__(model)
        options = model.options
        self.contrastive = ContrastiveLoss(options.margin)
        self.distillation = DistillationLoss(soft=options.distillation == "soft", temperature=options.temperature)
        self.teacher = None
        if options.teacher is None:
            self.notes.append("trs_deit has no teacher, so its distillation token learns from the labels")
        else:
            self.teacher = Teacher(options.teacher, model).to(model.classifier.weight.device)

    def forward(self, images: Tensor, targets: Tensor) -> Step:
        options = self.model.options
        token, class_logits, distillation_logits = self.model.heads(images)
        terms = {
            "cross_entropy": (1 - options.alpha) * self.cross_entropy(class_logits, targets),
            "contrastive": options.contrastive_weight * self.contrastive(token, targets),
        }
        if self.teacher is None:
            terms["second_head"] = options.alpha * self.cross_entropy(distillation_logits, targets)
        else:
            terms["distillation"] = options.alpha * self.distillation(distillation_logits, self.teacher(images))
        return Step.of((class_logits + distillation_logits) / 2, **terms)
