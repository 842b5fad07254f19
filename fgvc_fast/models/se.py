"""Squeeze-and-excitation on the last feature map (Hu et al., 2018)."""

from dataclasses import dataclass

from torch import Tensor, nn

from fgvc_fast.models.backbones import ConvBackbone
from fgvc_fast.models.base import Model, Options, Spec
from fgvc_fast.models.registry import register
from fgvc_fast.nn import MultiExcitation
from fgvc_fast.validation import check_range


@dataclass(frozen=True)
class GateOptions(Options):
    """Options of the methods with excitation gates, whose hidden width is the channels over `reduction`."""

    reduction: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(1, reduction=self.reduction)


@register("se")
class SE(Model[GateOptions]):
    """One channel gate, average pooling and a linear classifier."""

    options_type = GateOptions

    def __init__(self, spec: Spec, options: GateOptions) -> None:
        super().__init__(spec, options)
        self.backbone = ConvBackbone(spec.backbone)
        (channels,) = self.backbone.channels
        self.gate = MultiExcitation(channels, 1, reduction=options.reduction, pool="avg")
        self.classifier = nn.Linear(channels, spec.num_classes)

    def features(self, images: Tensor) -> Tensor:
        return self.gate(self.backbone(images)[0]).flatten(1)
