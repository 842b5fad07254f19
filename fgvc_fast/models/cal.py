"""Counterfactual attention learning: attention must beat random attention (Rao et al., 2021)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast import ops
from fgvc_fast.models.backbones import ConvBackbone
from fgvc_fast.models.base import Model, Objective, Options, Spec, Step
from fgvc_fast.models.evidence import Evidence, enlarge
from fgvc_fast.models.registry import register
from fgvc_fast.nn import BilinearPool
from fgvc_fast.validation import check_range

FEATURE_SCALE = 100.0
CENTRE_RATE = 0.05
MAPS_SHOWN = 3
TEST_CROPS = {2: ((0.1, 0.05),), 8: ((0.3, 0.1), (0.2, 0.1), (0.1, 0.05))}  # views: (threshold, margin) of each crop


@dataclass(frozen=True)
class CALOptions(Options):
    attention_maps: int = 32
    last_stride: Literal[1, 2] = 1
    test_views: Literal[1, 2, 8] = 1  # more than one is scored apart from the single view

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(1, attention_maps=self.attention_maps)


def attended_pixels(maps: Tensor, threshold: Tensor | float, size: tuple[int, ...]) -> Tensor:
    """Where maps [B, 1, h, w], enlarged to `size`, reach `threshold` times their peak. A blank map attends nowhere."""
    maps = maps.float()
    peak = maps.amax((2, 3), keepdim=True)
    return (F.interpolate(maps, size, mode="bilinear", align_corners=True) >= threshold * peak) & (peak > 0)


def attention_boxes(attended: Tensor, margin: float) -> Tensor:
    """Boxes [B, 1, 4] around masks [B, 1, H, W], widened by `margin` of the image. An empty mask gives the image."""
    edges = []
    for occupied in (attended.any(2), attended.any(3)):  # columns, then rows
        length = occupied.shape[2]
        flags = occupied.int()  # argmax finds the first 1, or 0 if there is none
        first, last = flags.argmax(2), length - 1 - flags.flip(2).argmax(2)
        start = (first - margin * length).long().clamp(min=0)
        edges.append((start, (last + margin * length).long().clamp(max=length).maximum(start + 1)))
    (x0, x1), (y0, y1) = edges
    return torch.stack([x0, y0, x1, y1], 2)


def attention_crop(images: Tensor, maps: Tensor, threshold: Tensor | float, margin: float) -> Tensor:
    """Zoom each image in on what its map [B, 1, h, w] attends to."""
    boxes = attention_boxes(attended_pixels(maps, threshold, images.shape[2:]), margin)
    return ops.crop_regions(images, boxes, images.shape[2])[:, 0]


@register("cal")
class CAL(Model[CALOptions]):
    """Pools the last map under each of several attention maps and classifies the result."""

    default_backbone = "resnet101.tv_in1k"
    options_type = CALOptions
    backbone: ConvBackbone

    def __init__(self, spec: Spec, options: CALOptions) -> None:
        super().__init__(spec, options)
        self.backbone = ConvBackbone(spec.backbone, output_stride=16 if options.last_stride == 1 else None)
        if options.last_stride == 1:
            for conv in self.backbone.modules():  # timm makes up for the stride by dilating; CAL does not
                if type(conv) is nn.Conv2d and conv.dilation == conv.padding == (2, 2):
                    conv.dilation = conv.padding = (1, 1)
        (channels,) = self.backbone.channels
        maps = options.attention_maps
        self.attention = nn.Sequential(nn.Conv2d(channels, maps, 1, bias=False), nn.BatchNorm2d(maps, 1e-3), nn.ReLU())
        self.pool = BilinearPool(eps=1e-6)
        self.classifier = nn.Linear(maps * channels, spec.num_classes, bias=False)

    def attend(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The attention maps [B, M, h, w] and the feature map [B, C, h, w]."""
        (features,) = self.backbone(images.contiguous(memory_format=torch.channels_last))
        return self.attention(features), features

    def classify(self, attention: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the unit-length pooled features [B, M * C]."""
        pooled = self.pool(attention, features.to(attention.dtype))
        return self.classifier(FEATURE_SCALE * pooled), pooled

    def features(self, images: Tensor) -> Tensor:
        return FEATURE_SCALE * self.classify(*self.attend(images))[1]

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(*self.attend(images))[0]

    def evidence(self, images: Tensor, targets: Tensor) -> Evidence:
        """The mean attention, which the test crops follow, and the maps that add most to the targets' logits."""
        attention, features = self.attend(images)
        terms = self.classify(attention, features)[1] * self.classifier.weight[targets]
        shares = terms.unflatten(1, (attention.shape[1], -1)).sum(2)  # [B, M]
        best = attention.take_along_dim(shares.argsort(dim=1, descending=True)[:, :MAPS_SHOWN, None, None], 1)
        maps = {"mean attention": attention.mean(1)} | {f"attention {n}": m for n, m in enumerate(best.unbind(1), 1)}
        return Evidence({name: enlarge(heat, images) for name, heat in maps.items()})

    def multi_view(self, images: Tensor, views: Literal[2, 8]) -> Tensor:
        """Mean logits of the image and its attention crops; eight views repeat that for the mirrored image."""
        logits = []
        for view in (images, images.flip(3)) if views == 8 else (images,):
            attention, features = self.attend(view)
            logits.append(self.classify(attention, features)[0])
            mean_map = attention.mean(1, keepdim=True)
            logits += [self(attention_crop(view, mean_map, *crop)) for crop in TEST_CROPS[views]]
        return torch.stack(logits).mean(0)

    def other_inference(self) -> dict[str, Callable[[Tensor], Tensor]]:
        views = self.options.test_views
        return {} if views == 1 else {f"{views}_views": lambda images: self.multi_view(images, views)}

    def objective(self) -> "CALObjective":
        return CALObjective(self)


class CALObjective(Objective[CAL]):
    """Cross-entropy on the image, on its attention crop and drop, and on attention's effect; plus a centre loss."""

    centres: Tensor

    def __init__(self, model: CAL) -> None:
        super().__init__(model)
        self.register_buffer("centres", torch.zeros_like(model.classifier.weight, dtype=torch.float32))

    def _pass(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Logits, their gain over counterfactual attention, the pooled features and the attention."""
        attention, features = self.model.attend(images)
        logits, pooled = self.model.classify(attention, features)
        counterfactual = 2 * torch.rand_like(attention) if self.training else torch.ones_like(attention)
        return logits, logits - self.model.classify(counterfactual, features)[0], pooled, attention

    @torch.no_grad()
    def _crop_and_drop(self, images: Tensor, attention: Tensor) -> Tensor:
        """[2B, 3, H, W]: each image zoomed in on one random attention map, then with another one's peak erased."""
        weights = (attention.float().sum((2, 3)) + 1e-6).sqrt()[:, None].expand(-1, 2, -1)
        # The winner of an exponential race is a weighted draw, with none of multinomial's checks on the host.
        drawn = (weights / -torch.rand_like(weights).log()).argmax(2)
        crop_map, drop_map = attention.take_along_dim(drawn[..., None, None], 1).split(1, 1)
        crop_chance, drop_chance = torch.rand(2, len(images), 1, 1, 1, device=images.device)
        crops = attention_crop(images, crop_map, 0.4 + 0.2 * crop_chance, margin=0.1)
        dropped = attended_pixels(drop_map, 0.2 + 0.3 * drop_chance, images.shape[2:])
        return torch.cat([crops, images * ~dropped])

    def update_state(self, observed: Sequence[Tensor]) -> None:
        offsets, targets = observed
        repeats = (targets[:, None] == targets).sum(1, keepdim=True)  # images of one class average their updates
        self.centres.index_add_(0, targets, CENTRE_RATE * offsets / repeats)

    def forward(self, images: Tensor, targets: Tensor) -> Step:
        logits, effect, pooled, attention = self._pass(images)
        augmented_logits, augmented_effect, _, _ = self._pass(self._crop_and_drop(images, attention))
        offsets = pooled.float() - F.normalize(self.centres[targets], dim=1)
        return Step.of(
            logits,
            self.observe(offsets, targets),
            image=self.cross_entropy(logits, targets) / 3,
            augmented=self.cross_entropy(augmented_logits, targets.repeat(2)) * 2 / 3,
            effect=self.cross_entropy(torch.cat([effect, augmented_effect]), targets.repeat(3)),
            centre=offsets.square().sum() / len(targets),
        )
