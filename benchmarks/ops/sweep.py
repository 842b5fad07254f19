"""Which shapes are timed: the papers', batch 1, ten times the usual size, and odd ones drawn from a seed."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Shape = dict[str, Any]
FORMATS = (("float32", False), ("bfloat16", True), ("float32", True), ("bfloat16", False))  # dtype, channels-last


@dataclass(frozen=True)
class Workload:
    op: str
    kind: str
    shape: Shape
    dtype: str
    channels_last: bool


def _maps(batch: int, channels: int, side: int, **rest: Any) -> Shape:
    return {"batch": batch, "channels": channels, "height": side, "width": side, **rest}


# The first shape of each op is its usual one.
PAPER_SHAPES: dict[str, list[Shape]] = {
    "multi_excite": [
        _maps(16, 2048, 14, pool="max", complementary=True),  # CSE
        _maps(10, 2048, 14, pool="avg"),  # OSME
        _maps(16, 1024, 28, complementary=True),  # CSE, before the fusion
        _maps(16, 2048, 14, gates=1),  # SE
    ],
    "cross_channel_max_pool": [_maps(16, 2048, 14, groups=200), _maps(32, 512, 28, groups=200)],
    "mutual_channel_loss": [_maps(16, 2048, 14, groups=200), _maps(32, 512, 28, groups=200)],  # MC-Loss, BARAN
    "bilinear_pool": [_maps(16, 512, 28)],  # B-CNN
    "bilinear_pool_of_two": [_maps(4, 32, 28, others=2048), _maps(16, 512, 28, others=512)],  # CAL, BARAN
    "anchor_nms": [{"batch": 16, "image_size": 448}],
    "pairwise_distances": [{"rows": 256, "columns": 256, "depth": 1024}],
    "npair_loss": [{"batch": 10, "branches": 2, "depth": 1024}, {"batch": 128, "branches": 2, "depth": 1024}],
    "crop_regions": [{"batch": 8, "height": 448, "width": 448, "regions": 6, "size": 224}],
    "attention_rollout": [{"batch": 1, "layers": 11, "heads": 12, "tokens": 786}],  # TRS-DeiT
}


def _odd_shape(op: str, draw: random.Random) -> Shape:
    between = draw.randint
    maps = {"batch": between(3, 25), "channels": between(100, 1500), "height": between(5, 30), "width": between(5, 30)}
    gates = {"gates": between(1, 3), "pool": draw.choice([None, "avg", "max"]), "complementary": draw.random() < 0.5}
    narrow, groups = maps | {"channels": between(50, 500)}, {"groups": between(5, 100)}
    metric = draw.choice(["euclidean", "cosine", "dot"])
    images = {"batch": between(2, 9), "height": between(150, 500), "width": between(150, 500)}
    shapes: dict[str, Shape] = {
        "multi_excite": maps | gates,
        "cross_channel_max_pool": maps | groups,
        "mutual_channel_loss": maps | groups,
        "bilinear_pool": narrow,
        "bilinear_pool_of_two": narrow | {"others": between(50, 500)},
        "anchor_nms": {"batch": between(3, 50), "image_size": between(200, 640), "k": between(3, 9)},
        "pairwise_distances": {
            "rows": between(50, 1500),
            "columns": between(50, 1500),
            "depth": between(50, 1500),
            "metric": metric,
        },
        "npair_loss": {"batch": between(5, 100), "branches": between(1, 4), "depth": between(100, 2000)},
        "crop_regions": images | {"regions": between(1, 7), "size": between(50, 250)},
        "attention_rollout": {
            "batch": 1,
            "layers": between(6, 12),
            "heads": between(2, 6),
            "tokens": between(786, 1100),
        },
    }
    return shapes[op]


def in_formats(op: str, kind: str, shape: Shape, formats: tuple[tuple[str, bool], ...] = FORMATS) -> Iterator[Workload]:
    """One workload per format that differs for this op: only maps have a layout."""
    for dtype, channels_last in dict.fromkeys((dtype, last and "height" in shape) for dtype, last in formats):
        yield Workload(op, kind, shape, dtype, channels_last)


def workloads(op: str, seed: int) -> Iterator[Workload]:
    """The usual shape runs in all four formats; others in float32 contiguous and bfloat16 channels-last."""
    usual, *others = PAPER_SHAPES[op]
    yield from in_formats(op, "paper", usual)
    for shape in others:
        yield from in_formats(op, "paper", shape, FORMATS[:2])

    size = next(iter(usual))  # the batch, or the rows
    if op == "attention_rollout":  # its usual batch is 1, and ten matrix chains would take minutes: TransFG's tokens
        yield from in_formats(op, "large", usual | {"tokens": 1370}, FORMATS[:2])
    else:
        yield from in_formats(op, "single", usual | {size: 1}, FORMATS[:2])
        yield from in_formats(op, "large", usual | {size: 10 * usual[size]}, FORMATS[:2])

    draw = random.Random(f"{op}-{seed}")
    for pair in FORMATS:
        yield from in_formats(op, "odd", _odd_shape(op, draw), (pair,))
