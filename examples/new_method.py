"""A new method in one file: generalised-mean pooling, trained with a contrastive term.

python examples/new_method.py
"""

from dataclasses import dataclass

from torch import Tensor, nn

import fgvc_fast
from fgvc_fast.data import read_dataset
from fgvc_fast.models import Model, Objective, Options, Spec, Step, register
from fgvc_fast.models.backbones import ConvBackbone
from fgvc_fast.nn import ContrastiveLoss


@dataclass(frozen=True)
class GeMOptions(Options):
    power: float = 3.0  # 1 is the mean, and a large power the maximum
    contrastive_weight: float = 0.5


@register("gem")
class GeM(Model[GeMOptions]):
    """The deployable network. `forward` applies `classifier` to `features`."""

    options_type = GeMOptions

    def __init__(self, spec: Spec, options: GeMOptions) -> None:
        super().__init__(spec, options)
        self.backbone = ConvBackbone(spec.backbone)
        self.classifier = nn.Linear(self.backbone.channels[0], spec.num_classes)

    def features(self, images: Tensor) -> Tensor:
        (maps,) = self.backbone(images)
        power = self.options.power
        return maps.float().clamp(min=1e-6).pow(power).mean((2, 3)).pow(1 / power)

    def objective(self) -> "GeMObjective":
        return GeMObjective(self)


class GeMObjective(Objective[GeM]):
    """All that only training needs. A method with cross-entropy alone can leave it out."""

    def __init__(self, model: GeM) -> None:
        super().__init__(model)
        self.contrastive = ContrastiveLoss()

    def forward(self, images: Tensor, targets: Tensor) -> Step:
        features = self.model.features(images)
        logits = self.model.classifier(features)
        contrastive = self.model.options.contrastive_weight * self.contrastive(features, targets)
        return Step.of(logits, cross_entropy=self.cross_entropy(logits, targets), contrastive=contrastive)


if __name__ == "__main__":
    result = fgvc_fast.train(model="gem", options={"power": 4.0}, epochs=1)  # on the built-in data
    print(f"top-1: {result.top1:.1f}%")

    model = fgvc_fast.load(result.checkpoint)  # another program imports this file first, which registers "gem"
    bird = read_dataset(None).held_out["test"][0]
    (prediction,) = fgvc_fast.predict(model, bird.picture())
    print(f"predicted {prediction.label!r} for {model.classes[bird.label]!r}")
