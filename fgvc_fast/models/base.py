"""The contract between a method and the trainer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast.config import TrainConfig
from fgvc_fast.data import Preprocessing
from fgvc_fast.models.backbones import BackboneSpec, pretrained_config
from fgvc_fast.models.evidence import Evidence, grad_cam
from fgvc_fast.validation import check_range


@dataclass(frozen=True)
class Spec:
    """What every model is built from, apart from its own options."""

    name: str
    num_classes: int
    backbone: BackboneSpec


@dataclass(frozen=True)
class Options:
    """Options that every method has. Each method extends them with its own."""

    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        check_range(0, 1, label_smoothing=self.label_smoothing)


class Step(NamedTuple):
    """One pass of an objective.

    Attributes:
        loss: The sum of the terms.
        losses: The named and weighted terms, detached.
        logits: [B, classes].
        observed: What `Objective.observe` returned, if the objective has running state.
    """

    loss: Tensor
    losses: dict[str, Tensor]
    logits: Tensor
    observed: tuple[Tensor, ...] = ()

    @classmethod
    def of(cls, logits: Tensor, observed: tuple[Tensor, ...] = (), **terms: Tensor) -> Self:
        """The step whose loss is the sum of `terms`."""
        loss = torch.stack(list(terms.values())).sum()
        return cls(loss, {name: term.detach() for name, term in terms.items()}, logits, observed)


OptionsT = TypeVar("OptionsT", bound=Options)


class Model(nn.Module, Generic[OptionsT]):
    """A deployable network: normalised images [B, 3, H, W] to logits [B, classes].

    A method defines `features` and a `classifier` for them, or else its own `forward`.
    Whatever lies under `backbone` trains at the backbone's learning rate; the rest is the head.
    """

    default_backbone: ClassVar[str] = "resnet50.tv_in1k"
    options_type: ClassVar[type[Options]] = Options
    backbone: nn.Module
    classifier: nn.Linear

    def __init__(self, spec: Spec, options: OptionsT) -> None:
        super().__init__()
        self.spec = spec
        self.options = options
        self.classes = [str(label) for label in range(spec.num_classes)]
        size, weights = spec.backbone.image_size, pretrained_config(spec.backbone.name)
        self.preprocessing = Preprocessing(
            size, round(size * TrainConfig.resize_ratio), TrainConfig.keep_aspect, weights.mean, weights.std
        )

    def features(self, images: Tensor) -> Tensor:
        """What the last linear layer sees, for retrieval: [B, D]. Several such layers' inputs are concatenated."""
        raise NotImplementedError(f"{type(self).__name__} defines no `features`")

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.features(images))

    def evidence(self, images: Tensor, targets: Tensor) -> Evidence:
        """What in the images speaks for the classes `targets` [B], in eval mode. This one is Grad-CAM."""
        return grad_cam(self, images, targets)

    def objective(self) -> "Objective[Any]":
        """A new module that computes this model's training loss."""
        return Objective(self)

    def other_inference(self) -> dict[str, Callable[[Tensor], Tensor]]:
        """Dearer ways from images to logits, by name. Each is scored apart from `forward`."""
        return {}


ModelT = TypeVar("ModelT", bound=Model[Any])


class Objective(nn.Module, Generic[ModelT]):
    """Holds a model and all training-only state, and maps `(images, targets)` to a `Step`. This one is cross-entropy.

    Attributes:
        images_per_class: How many images of each of its classes a batch must hold, if that matters.
        notes: What the user should know about this objective. The trainer shows and records them.
        updates_itself: Whether a training pass updates the running state, such as class centres. The trainer turns
            this off, and calls `update_state` once a step with what every pass on every rank observed.
    """

    def __init__(self, model: ModelT) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self.images_per_class: int | None = None
        self.notes: list[str] = []
        self.updates_itself = True

    def update_state(self, observed: Sequence[Tensor]) -> None:
        """Fold what was observed of a batch into the running state. This objective has none."""

    def observe(self, *rows: Tensor) -> tuple[Tensor, ...]:
        """Offer tensors with a row per image to `update_state`. A pass returns the result in its `Step`."""
        rows = tuple(tensor.detach() for tensor in rows)
        if self.training and self.updates_itself:
            self.update_state(rows)
        return rows

    def cross_entropy(self, logits: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
        """Cross-entropy in float32, with the model's label smoothing."""
        smoothing = self.model.options.label_smoothing
        return F.cross_entropy(logits.float(), targets, reduction=reduction, label_smoothing=smoothing)

    def forward(self, images: Tensor, targets: Tensor) -> Step:
        logits = self.model(images)
        return Step.of(logits, cross_entropy=self.cross_entropy(logits, targets))
