import torch
from torch import Tensor

from fgvc_fast.ops._precision import widen


def anchor_nms(scores: Tensor, boxes: Tensor, k: int, iou_threshold: float) -> Tensor:
    batch, anchors = scores.shape
    scores, boxes = scores.detach(), widen(boxes.detach())
    low, high = boxes[:, :2], boxes[:, 2:]
    areas = (high - low).prod(1)
    indices = torch.arange(anchors, device=scores.device)
    alive = ~scores.isnan()  # [B, A]
    picks = []
    for _ in range(min(k, anchors)):
        best = torch.where(alive, scores, -torch.inf).amax(1, keepdim=True)
        first = torch.where(alive & (scores == best), indices, anchors).amin(1, keepdim=True)  # [B, 1]
        picks.append(torch.where(first < anchors, first, -1))
        pick = first.clamp(max=anchors - 1)
        overlap = (torch.minimum(high[pick], high) - torch.maximum(low[pick], low)).clamp(min=0).prod(2)
        iou = overlap / (areas[pick] + areas - overlap)
        alive = alive & ~(iou >= iou_threshold) & (indices != pick)
    return torch.cat([*picks, indices.new_full((batch, k - len(picks)), -1)], 1)
