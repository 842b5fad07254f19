"""Proposing, choosing and cutting out regions of an image."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fgvc_fast import ops


class AnchorGrid(nn.Module):
    """NTS-Net's anchors: three levels of boxes, sized in proportion to the image.

    The first level has cells of `stride` pixels and each further level doubles them. At 448 pixels and stride 32
    there are 1,614 anchors, ordered by level, scale, ratio, row and column.
    """

    REFERENCE_SIZE = 448
    RATIOS = (0.667, 1.0, 1.5)
    LEVELS = ((48, (1, 2)), (96, (1, 2)), (192, (0, 1, 2)))  # base size, and scales as thirds of an octave

    corners: Tensor

    def __init__(self, stride: int = 32) -> None:
        super().__init__()
        self.stride = stride
        self.anchors_per_cell = [len(thirds) * len(self.RATIOS) for _, thirds in self.LEVELS]
        sides = [base * 2 ** (third / 3) for base, thirds in self.LEVELS for third in thirds]
        halves = torch.tensor([(s * r**0.5 / 2, s / r**0.5 / 2) for s in sides for r in self.RATIOS])
        self.register_buffer("corners", torch.cat([-halves, halves], 1), persistent=False)

    def forward(self, image_size: int, grids: Sequence[Sequence[int]]) -> Tensor:
        """Int64 [A, 4] boxes as x0 y0 x1 y1, floored and not clipped, for each level's (rows, columns)."""
        corners = (self.corners.float() * (image_size / self.REFERENCE_SIZE)).split(self.anchors_per_cell)
        boxes = []
        for level, (offsets, grid) in enumerate(zip(corners, grids, strict=True)):
            axes = [(torch.arange(cells, device=offsets.device) + 0.5) * self.stride * 2**level for cells in grid]
            y, x = torch.meshgrid(axes, indexing="ij")
            boxes.append((offsets[:, None, None] + torch.stack([x, y, x, y], -1)).flatten(0, 2))
        return torch.cat(boxes).floor().long()


class AnchorNMS(nn.Module):
    """Greedy suppression of shared boxes: scores [B, A] and boxes [A, 4] to indices [B, k], padded with -1."""

    def __init__(self, k: int, iou_threshold: float = 0.25) -> None:
        super().__init__()
        self.k = k
        self.iou_threshold = iou_threshold

    def forward(self, scores: Tensor, boxes: Tensor) -> Tensor:
        return ops.anchor_nms(scores, boxes, self.k, self.iou_threshold)


class CropRegions(nn.Module):
    """Cut integer boxes [B, M, 4] out of images [B, C, H, W] and resize them to [B, M, C, size, size]."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, images: Tensor, boxes: Tensor) -> Tensor:
        return ops.crop_regions(images, boxes, self.size)


class PatchSelection(nn.Module):
    """The patch that each head attends to most, through all layers: int64 [B, heads], counted from the first patch.

    Takes one [B, heads, T, d] tensor of queries and of keys per layer, whose first `prefix_tokens` tokens are not
    patches. `rows` and `residual` are those of `attention_rollout`.
    """

    def __init__(self, prefix_tokens: int = 1, *, rows: Sequence[int] = (0,), residual: float = 0.0) -> None:
        super().__init__()
        self.prefix_tokens = prefix_tokens
        self.rows = tuple(rows)
        self.residual = residual

    def forward(self, queries: Sequence[Tensor], keys: Sequence[Tensor]) -> Tensor:
        rollout = ops.attention_rollout(queries, keys, rows=self.rows, residual=self.residual)
        return rollout[..., self.prefix_tokens :].argmax(-1)
