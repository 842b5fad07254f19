"""The calls that the tests of every op share."""

import torch

from fgvc_fast.testing.cases import (
    batch_norm,
    bilinear,
    crop,
    distances,
    excite,
    group_max,
    mutual_channel,
    nms,
    npair,
    rollout,
    smooth_gate,
    squares,
)

# Small and odd: one call of each op, and of each mode that has its own backward pass.
BASIC = [
    excite((2, 19, 3, 7), 2, 5),
    excite((2, 19, 3, 7), 2, 5, pool="max", complementary=True),
    group_max((2, 23, 5, 9), 7),
    mutual_channel((3, 23, 5, 9), 7),
    bilinear((3, 19, 3, 7)),
    bilinear((2, 5, 3, 7), 19),
    batch_norm((3, 19, 3, 7), relu=True),
    batch_norm((3, 19, 3, 7), adds=True, gate=smooth_gate, relu=True),
    nms(2, 70, 5, 0.25),
    distances("euclidean", 21, 9, 18),
    npair((7, 2, 21)),
    crop((2, 3, 13, 17), 2, 9),
    squares(4, 17),
    rollout(3, (2, 2, 19, 12), rows=(0, 1), residual=0.5),
]

# The other modes, sizes of 1, and sizes that span several tiles and blocks.
FURTHER = [
    excite((1, 1, 1, 1), 1, 1),
    excite((2, 6, 17, 17), 3, 3, complementary=True),
    excite((17, 3, 2, 2), 3, 18, pool="avg", complementary=True),
    excite((1, 70, 2, 3), 2, 4, pool="avg"),
    excite((1, 5, 17, 17), 1, 2, pool="max"),
    group_max((1, 6, 1, 1), 6),
    group_max((1, 100, 2, 9), 40),
    group_max((1, 600, 3, 3), 2),
    group_max((1, 4, 33, 33), 1),
    mutual_channel((1, 100, 2, 3), 40, masked=False),
    mutual_channel((2, 520, 2, 3), 2),
    mutual_channel((1, 6, 33, 33), 2),
    bilinear((1, 70, 5, 8)),
    bilinear((1, 70, 2, 2), 135),
    bilinear((2, 3, 1, 1), 2),
    nms(1, 1, 3, 0.5),
    nms(1, 33, 40, 0.1),
    *(distances(metric, 70, 67) for metric in ("euclidean", "cosine", "dot")),
    *(distances(metric, 5, 67, 3) for metric in ("cosine", "dot")),
    npair((9, 1, 8), metric="dot"),
    npair((4, 3, 40), metric="euclidean", include_self=True),
    npair((17, 2, 6)),
    crop((1, 1, 70, 150), 2, 11),
    crop((1, 5, 6, 7), 2, 30),
    crop((1, 2, 8, 8), 3, 1),
    batch_norm((1, 1, 1, 2)),
    batch_norm((9, 5, 1, 1), adds=True),
    batch_norm((2, 33, 17, 19), gate=smooth_gate, relu=True),
    batch_norm((2, 19, 5, 7), training=False, relu=True),
    batch_norm((2, 19, 5, 7), training=False, adds=True, gate=smooth_gate),
    excite((2, 5, 5, 7), 3, 2),
    excite((2, 5, 5, 7), 1, 2, pool="max"),
    *(squares(4, size) for size in (1, 4, 10)),
    *(squares(4, 46, dtype) for dtype in (torch.bfloat16, torch.float16, torch.uint8)),
    rollout(1, (1, 1, 5, 3)),
    rollout(2, (1, 1, 70, 16), rows=(66, 3, 3)),
]

NOT_DIFFERENTIABLE = ("anchor_nms", "attention_rollout", "crop_normalize")
