"""NTS-Net (Yang et al., 2018) and bprRPN: propose regions, look at each again, and classify them with the whole."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, cast

import torch
import torch.nn.functional as F
from timm.models.resnet import Bottleneck
from torch import Tensor, nn

from fgvc_fast import ops
from fgvc_fast.models.backbones import ConvBackbone
from fgvc_fast.models.base import Model, Objective, Options, Spec, Step
from fgvc_fast.models.evidence import Evidence
from fgvc_fast.models.registry import register
from fgvc_fast.nn import ECA, AnchorGrid, RankingLoss
from fgvc_fast.validation import check_range

PROPOSAL_WIDTH = 128


@dataclass(frozen=True)
class NTSOptions(Options):
    ranking: Literal["hinge", "bpr"] = "hinge"
    eca: bool = False
    proposals: int = 6  # regions that are cropped and ranked in training
    parts: int = 4  # the best of them, which are classified with the image
    nms_threshold: float = 0.25
    dropout: float = 0.5
    proposal_norm: bool = False  # BatchNorm in the proposal net, whose units otherwise die at AdamW's rates

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(1, proposals=self.proposals)
        check_range(1, self.proposals, parts=self.parts)
        check_range(0, 1, nms_threshold=self.nms_threshold, dropout=self.dropout)


@dataclass(frozen=True)
class BPROptions(NTSOptions):
    ranking: Literal["hinge", "bpr"] = "bpr"
    eca: bool = True
    label_smoothing: float = 0.1


class Proposals(NamedTuple):
    """The M best regions of each image. Where fewer survive suppression, the best repeats as padding."""

    boxes: Tensor  # [B, M, 4]
    scores: Tensor  # [B, M]
    valid: Tensor  # [B, M]
    anchors: Tensor  # [A, 4]: what they were chosen from


def insert_eca(backbone: ConvBackbone) -> None:
    """Gate every residual branch, leaving the network's function as it was."""
    for block in backbone.residual_blocks():
        norm = cast(nn.BatchNorm2d, block.bn3 if isinstance(block, Bottleneck) else block.bn2)
        with torch.no_grad():  # the new gate starts at one half
            norm.weight.mul_(2)
            norm.bias.mul_(2)
        gate = ECA(len(norm.weight))
        block.se = gate if block.se is None else nn.Sequential(gate, block.se)


class ProposalNet(nn.Module):
    """Scores every anchor from a feature map."""

    def __init__(self, channels: int, stride: int, norm: bool) -> None:
        super().__init__()
        self.anchors = AnchorGrid(stride)
        self.levels = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, PROPOSAL_WIDTH, 3, step, padding=1, bias=not norm),
                nn.BatchNorm2d(PROPOSAL_WIDTH) if norm else nn.Identity(),
            )
            for width, step in ((channels, 1), (PROPOSAL_WIDTH, 2), (PROPOSAL_WIDTH, 2))
        )
        self.scorers = nn.ModuleList(nn.Conv2d(PROPOSAL_WIDTH, count, 1) for count in self.anchors.anchors_per_cell)
        # Only chosen anchors learn, and the small ones, being many, would win at first and mostly show background.
        for level, scorer in enumerate(self.scorers):
            nn.init.constant_(scorer.get_parameter("bias"), level)

    def forward(self, x: Tensor, image_size: int) -> tuple[Tensor, Tensor]:
        """Scores [B, A] and boxes [A, 4]."""
        scores, grids = [], []
        for level, score in zip(self.levels, self.scorers, strict=True):
            x = level(x).relu()
            scores.append(score(x).flatten(1))
            grids.append(x.shape[2:])
        return torch.cat(scores, 1).float(), self.anchors(image_size, grids)


@register("nts_net")
class NTSNet(Model[NTSOptions]):
    """One backbone sees the image, then its best regions at half the image's size."""

    options_type: ClassVar[type[NTSOptions]] = NTSOptions
    backbone: ConvBackbone

    def __init__(self, spec: Spec, options: NTSOptions) -> None:
        super().__init__(spec, options)
        self.backbone = ConvBackbone(spec.backbone)
        spec.backbone.probe(self.backbone, spec.backbone.image_size // 2)
        if options.eca:
            insert_eca(self.backbone)
        # Training normalises images and crops apart, so statistics mixed from both would suit neither.
        self.crop_backbone = self.backbone.twin()
        (channels,) = self.backbone.channels
        self.proposal_net = ProposalNet(channels, self.backbone.stride, options.proposal_norm)
        self.dropout = nn.Dropout(options.dropout)
        self.image_classifier = nn.Linear(channels, spec.num_classes)
        self.part_classifier = nn.Linear(channels, spec.num_classes)
        self.classifier = nn.Linear((options.parts + 1) * channels, spec.num_classes)

    def propose(self, images: Tensor, count: int) -> tuple[Tensor, Proposals]:
        """The first pass: the image's features [B, C] and its `count` best regions."""
        (features,) = self.backbone(images)
        scores, anchors = self.proposal_net(features.detach(), min(images.shape[2:]))
        picks = ops.anchor_nms(scores.detach(), anchors, count, self.options.nms_threshold)
        valid = picks >= 0
        index = picks.where(valid, picks[:, :1]).clamp(min=0)
        return self.dropout(features.mean((2, 3))), Proposals(anchors[index], scores.gather(1, index), valid, anchors)

    def describe(self, images: Tensor, proposals: Proposals) -> Tensor:
        """The second pass: each region's features [B, M, C], zero for padding."""
        crops = ops.crop_regions(images.detach(), proposals.boxes, min(images.shape[2:]) // 2)
        (features,) = self.crop_backbone(crops.flatten(0, 1).contiguous(memory_format=torch.channels_last))
        return self.dropout(features.mean((2, 3))).unflatten(0, crops.shape[:2]) * proposals.valid[..., None]

    def join(self, image: Tensor, regions: Tensor) -> Tensor:
        """The best regions' features, then the image's."""
        return torch.cat([regions[:, : self.options.parts].flatten(1), image], 1)

    def features(self, images: Tensor) -> Tensor:
        image, proposals = self.propose(images, self.options.parts)
        return self.join(image, self.describe(images, proposals))

    def evidence(self, images: Tensor, targets: Tensor) -> Evidence:
        _, proposals = self.propose(images, self.options.parts)
        parts = (proposals.boxes * proposals.valid[..., None]).split(1, 1)
        return Evidence(boxes={f"part {rank}": box for rank, box in enumerate(parts, 1)})

    def regions(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The boxes [B, parts, 4] that a prediction uses, and all boxes [A, 4] that it could have used."""
        _, proposals = self.propose(images, self.options.parts)
        return proposals.boxes, proposals.anchors

    def objective(self) -> "NTSObjective":
        return NTSObjective(self)


@register("bpr_rpn")
class BPRRPN(NTSNet):
    """NTS-Net with BPR ranking, ECA in every block and label smoothing."""

    options_type = BPROptions


class NTSObjective(Objective[NTSNet]):
    """Cross-entropy on the image, each region and their concatenation, and a ranking loss for the proposal net."""

    def __init__(self, model: NTSNet) -> None:
        super().__init__(model)
        self.ranking = RankingLoss(model.options.ranking)

    def forward(self, images: Tensor, targets: Tensor) -> Step:
        model = self.model
        image, proposals = model.propose(images, model.options.proposals)
        regions = model.describe(images, proposals)
        logits = model.classifier(model.join(image, regions))

        region_logits = model.part_classifier(regions).float().mT  # [B, classes, M]
        region_targets = targets[:, None].expand_as(proposals.valid)
        region_losses = self.cross_entropy(region_logits, region_targets, reduction="none")
        unsmoothed = F.cross_entropy(region_logits.detach(), region_targets, reduction="none")
        return Step.of(
            logits,
            image=self.cross_entropy(model.image_classifier(image), targets),
            concat=self.cross_entropy(logits, targets),
            part=(region_losses * proposals.valid).sum() / proposals.valid.sum().clamp(min=1),
            ranking=self.ranking(proposals.scores, unsmoothed, proposals.valid),
        )
