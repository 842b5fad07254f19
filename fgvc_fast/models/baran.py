"""BARAN: two ResNeXt streams with split attention, multiplied into one map that MC-Loss shapes."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from timm.models.resnet import Bottleneck
from torch import Tensor, nn

from fgvc_fast.models.backbones import BackboneSpec, ConvBackbone
from fgvc_fast.models.base import Spec
from fgvc_fast.models.mc_loss import MCModel, MCOptions, mc_head, projection
from fgvc_fast.models.registry import register
from fgvc_fast.nn import BilinearPool, SplitAttention
from fgvc_fast.validation import InputError, check_range

FUSED_CHANNELS = 512
ROOT_EPS = 1e-3  # bounds the root's slope at zero


@dataclass(frozen=True)
class BARANOptions(MCOptions):
    split_attention: bool = True
    head: Literal["product", "outer_product"] = "product"
    resnext29: bool = False  # keep three blocks of each of the first three stages
    cardinality: int | None = None  # these two reshape the backbone, so no weights exist for the result
    group_width: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(2, cardinality=self.cardinality)
        check_range(1, group_width=self.group_width)


def _stream(spec: BackboneSpec, options: BARANOptions) -> ConvBackbone:
    if spec.pretrained and (options.cardinality or options.group_width):
        raise InputError(f"{spec.name} has no weights for another cardinality or group_width; set pretrained=false")
    stream = ConvBackbone(
        spec, skip=int(options.resnext29), cardinality=options.cardinality, base_width=options.group_width
    )
    if options.resnext29:
        for stage in stream.residual_stages():
            del stage[3:]
    if options.split_attention:
        for block in stream.residual_blocks():
            if not isinstance(block, Bottleneck) or block.conv2.groups == 1:
                raise spec.unsuitable("split attention needs a ResNeXt's branches; choose one or turn it off")
            block.add_module("conv3", SplitAttention(block.conv3, block.conv2.groups))
    return stream


def _averaging_projection(in_channels: int, out_channels: int) -> nn.Sequential:
    """A projection that starts by pooling neighbouring channels, since a random one scrambles pretrained features."""
    layers = projection(in_channels, out_channels)
    neighbours = F.adaptive_max_pool1d(torch.eye(in_channels), out_channels).T  # [out, in] of 0 and 1
    with torch.no_grad():  # a little of the random start stays, to make the streams differ
        layers.get_parameter("0.weight").mul_(0.1).add_(neighbours[..., None, None], alpha=0.5)
    return layers


@register("baran")
class BARAN(MCModel[BARANOptions]):
    """Each stream is projected to the same width; the root of their elementwise product is the fused map."""

    default_backbone = "resnext50_32x4d.a1h_in1k"
    options_type = BARANOptions
    backbone: nn.ModuleList

    def __init__(self, spec: Spec, options: BARANOptions) -> None:
        super().__init__(spec, options)
        streams = [_stream(spec.backbone, options) for _ in range(2)]
        self.backbone = nn.ModuleList(streams)
        self.channels = options.map_channels(FUSED_CHANNELS, spec.num_classes)
        self.projections = nn.ModuleList(_averaging_projection(stream.channels[0], self.channels) for stream in streams)
        self.pool = BilinearPool() if options.head == "outer_product" else None
        self.head = (
            nn.Linear(self.channels**2, spec.num_classes)
            if self.pool
            else mc_head(self.channels, spec.num_classes, options.pooling)
        )

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        a, b = (project(stream(images)[0]) for stream, project in zip(self.backbone, self.projections, strict=True))
        fused = (a * b + ROOT_EPS).sqrt()
        return fused, fused if self.pool is None else self.pool(a, b)
