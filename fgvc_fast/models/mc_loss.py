"""Mutual-channel loss: each class owns channels that must be telling and diverse (Chang et al., 2020)."""

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor, nn

from fgvc_fast.models.backbones import ConvBackbone
from fgvc_fast.models.base import Model, Objective, Options, Spec, Step
from fgvc_fast.models.fusion import global_pool
from fgvc_fast.models.registry import register
from fgvc_fast.nn import MutualChannelLoss, VectorBatchNorm
from fgvc_fast.nn.attention import Pool
from fgvc_fast.validation import InputError, check_range

HEAD_WIDTH = 512
CHANNELS_PER_CLASS = 3  # when the usual map has fewer channels than there are classes


@dataclass(frozen=True)
class MCOptions(Options):
    channels: int | None = None  # of the map that the loss sees
    mc_weight: float = 0.005  # 0 is cross-entropy alone
    discriminality_weight: float = 1.0
    diversity_weight: float = 10.0
    channel_mask: bool = True
    pooling: Pool = "max"  # of the map, for the classifier

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(0, mc_weight=self.mc_weight, diversity_weight=self.diversity_weight)
        check_range(0, discriminality_weight=self.discriminality_weight)

    def map_channels(self, usual: int, num_classes: int) -> int:
        """The map's width: the one asked for, else `usual` if every class can have a channel of it."""
        if self.channels is None:
            return usual if usual >= num_classes else CHANNELS_PER_CLASS * num_classes
        if self.channels < num_classes:
            raise InputError(f"channels must be at least the {num_classes} classes, got {self.channels}")
        return self.channels


def projection(in_channels: int, out_channels: int) -> nn.Sequential:
    """A 1x1 convolution, BatchNorm and ReLU."""
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 1, bias=False), nn.BatchNorm2d(out_channels), nn.ReLU())


class _MaxPool(nn.Module):
    """Not `AdaptiveMaxPool2d`, which torch 2.11 cannot export to ONNX."""

    def forward(self, x: Tensor) -> Tensor:
        return global_pool(x, "max")


def mc_head(channels: int, num_classes: int, pool: Pool) -> nn.Sequential:
    """The paper's classifier: pooling and two normalised linear layers."""
    return nn.Sequential(
        _MaxPool() if pool == "max" else nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        VectorBatchNorm(channels),
        nn.Linear(channels, HEAD_WIDTH, bias=False),
        VectorBatchNorm(HEAD_WIDTH),
        nn.ELU(),
        nn.Linear(HEAD_WIDTH, num_classes),
    )


MCOptionsT = TypeVar("MCOptionsT", bound=MCOptions)


class MCModel(Model[MCOptionsT]):
    """A model that trains with MC-Loss on a map of `channels` channels."""

    channels: int
    head: nn.Module

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The map [B, channels, H, W], and what `head` takes."""
        raise NotImplementedError

    def map_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The map and the logits."""
        feature_map, x = self.encode(images)
        return feature_map, self.head(x)

    def features(self, images: Tensor) -> Tensor:
        x = self.encode(images)[1]
        return self.head[:-1](x) if isinstance(self.head, nn.Sequential) else x

    def forward(self, images: Tensor) -> Tensor:
        return self.map_and_logits(images)[1]

    def objective(self) -> Objective["MCModel[MCOptionsT]"]:
        return MCObjective(self) if self.options.mc_weight else Objective(self)


class MCObjective(Objective[MCModel[MCOptionsT]]):
    """Cross-entropy plus the two mutual-channel terms."""

    def __init__(self, model: MCModel[MCOptionsT]) -> None:
        super().__init__(model)
        options, classes = model.options, model.spec.num_classes
        self.mutual_channel = MutualChannelLoss(model.channels, classes, masked=options.channel_mask)
        self.discriminality_weight = options.mc_weight * options.discriminality_weight
        # The op divides diversity by the group size, and the paper does not.
        self.diversity_weight = options.mc_weight * options.diversity_weight * model.channels / classes

    def forward(self, images: Tensor, targets: Tensor) -> Step:
        features, logits = self.model.map_and_logits(images)
        discriminality, diversity = self.mutual_channel(features, targets)
        return Step.of(
            logits,
            cross_entropy=self.cross_entropy(logits, targets),
            discriminality=self.discriminality_weight * discriminality,
            diversity=self.diversity_weight * diversity,
        )


@register("mc_loss")
class MCNet(MCModel[MCOptions]):
    """MC-Loss on the backbone's last map, which is projected only if another width is needed."""

    options_type = MCOptions

    def __init__(self, spec: Spec, options: MCOptions) -> None:
        super().__init__(spec, options)
        self.backbone = ConvBackbone(spec.backbone)
        (width,) = self.backbone.channels
        self.channels = options.map_channels(width, spec.num_classes)
        self.project = nn.Identity() if self.channels == width else projection(width, self.channels)
        self.head = mc_head(self.channels, spec.num_classes, options.pooling)

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        feature_map = self.project(self.backbone(images)[0])
        return feature_map, feature_map
