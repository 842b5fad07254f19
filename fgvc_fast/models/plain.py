"""The baseline: a backbone and a linear classifier."""

from torch import Tensor, nn

from fgvc_fast.models.backbones import pretrained_config
from fgvc_fast.models.base import Model, Options, Spec
from fgvc_fast.models.registry import register


@register("plain")
class Plain(Model[Options]):
    """Any timm network with its own pooling and a new classifier."""

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        needs_size = pretrained_config(spec.backbone.name).fixed_input_size
        self.backbone = spec.backbone.create(img_size=spec.backbone.image_size if needs_size else None)
        self.classifier = nn.Linear(spec.backbone.probe(self.backbone).shape[1], spec.num_classes)

    def features(self, images: Tensor) -> Tensor:
        return self.backbone(images)
