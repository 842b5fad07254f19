"""Batched greedy non-maximum suppression over one shared set of boxes."""

import torch
from torch import Tensor

from fgvc_fast.ops._backend import takes_reference
from fgvc_fast.ops._checks import NUMBERS, check_count, check_fraction, check_tensor
from fgvc_fast.ops._registration import fused_op
from fgvc_fast.ops.anchor_nms import reference

MAX_ANCHORS = 2**30  # kernels hold indices in 32 bits


def anchor_nms(scores: Tensor, boxes: Tensor, k: int, iou_threshold: float) -> Tensor:
    """For each image, up to `k` times: pick the best remaining box and drop those with IoU ≥ `iou_threshold`.

    `torchvision.ops.nms` differs in keeping a box whose IoU equals the threshold. Of equal scores the lowest index
    wins, and a NaN score is never picked. IoU is computed in float32, with area (x₁ − x₀)(y₁ − y₀).

    Args:
        scores: [B, A].
        boxes: [A, 4] as x₀, y₀, x₁, y₁; floating-point or integer.
        k: how many boxes to pick.
        iou_threshold: between 0 and 1.

    Returns:
        int64 [B, k]: indices into `boxes`, best first, padded with −1 once no box remains.
    """
    check_tensor("scores", scores, ("B", "A"))
    anchors = scores.shape[1]
    check_tensor("boxes", boxes, (anchors, 4), NUMBERS, beside=scores)
    check_count("the number of boxes", anchors, 0, MAX_ANCHORS)
    check_count("k", k, 1, MAX_ANCHORS)
    check_fraction("iou_threshold", iou_threshold)
    if takes_reference("anchor_nms", scores, boxes):
        return reference.anchor_nms(scores, boxes, k, iou_threshold)
    return anchor_nms_forward(scores.contiguous(), boxes.contiguous(), k, iou_threshold)


@fused_op("CUDA")
def anchor_nms_forward(scores: Tensor, boxes: Tensor, k: int, iou_threshold: float) -> Tensor:
    return scores.new_empty((scores.shape[0], k), dtype=torch.int64)
