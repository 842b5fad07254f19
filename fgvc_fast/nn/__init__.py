"""Layers and losses that drop into any PyTorch model or training script."""

from fgvc_fast.nn.attention import ECA, MultiExcitation, SplitAttention
from fgvc_fast.nn.blocks import fuse_blocks
from fgvc_fast.nn.conv import Conv2d
from fgvc_fast.nn.losses import (
    ContrastiveLoss,
    CrossSemanticLoss,
    DistillationLoss,
    MutualChannelLoss,
    NPairLoss,
    PairwiseDistances,
    RankingLoss,
)
from fgvc_fast.nn.norm import VectorBatchNorm
from fgvc_fast.nn.pooling import BilinearPool, CrossChannelMaxPool
from fgvc_fast.nn.regions import AnchorGrid, AnchorNMS, CropRegions, PatchSelection

__all__ = [
    "ECA",
    "AnchorGrid",
    "AnchorNMS",
    "BilinearPool",
    "ContrastiveLoss",
    "Conv2d",
    "CropRegions",
    "CrossChannelMaxPool",
    "CrossSemanticLoss",
    "DistillationLoss",
    "MultiExcitation",
    "MutualChannelLoss",
    "NPairLoss",
    "PairwiseDistances",
    "PatchSelection",
    "RankingLoss",
    "SplitAttention",
    "VectorBatchNorm",
    "fuse_blocks",
]
