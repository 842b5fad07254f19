"""Launches kernels/cuda/anchor_nms.cu."""

import torch
from torch import Tensor

from fgvc_fast import _C


def anchor_nms_forward(scores: Tensor, boxes: Tensor, k: int, iou_threshold: float, picks: Tensor) -> None:
    workspace = torch.empty_like(scores, dtype=torch.int32) if scores.shape[1] > _C.cuda_shared_anchors else None
    stream = torch.cuda.current_stream(scores.device).cuda_stream
    _C.cuda_anchor_nms(scores.device.index, stream, scores, boxes, k, iou_threshold, workspace, picks)
