"""Bilinear CNN: classifies the products of all pairs of channels (Lin et al., 2015)."""

from torch import Tensor, nn

from fgvc_fast.models.backbones import ConvBackbone
from fgvc_fast.models.base import Model, Options, Spec
from fgvc_fast.models.registry import register
from fgvc_fast.nn import BilinearPool


@register("bcnn")
class BCNN(Model[Options]):
    """The symmetric form: one backbone's last map, pooled with itself."""

    default_backbone = "vgg16.tv_in1k"

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec, options)
        self.backbone = ConvBackbone(spec.backbone)
        self.pool = BilinearPool()
        self.classifier = nn.Linear(self.backbone.channels[0] ** 2, spec.num_classes)

    def features(self, images: Tensor) -> Tensor:
        return self.pool(self.backbone(images)[0])
