"""For each op: inputs of a given shape, everything that is timed on them, and the least work that they need."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torchvision
from timm.layers import SEModule
from torch import Tensor

from benchmarks.ops import baselines
from fgvc_fast import ops
from fgvc_fast.nn import AnchorGrid

Function = Callable[..., Any]


@dataclass(frozen=True)
class Placement:
    device: str
    dtype: torch.dtype
    channels_last: bool

    def randn(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, device=self.device)).to(self.dtype)

    def maps(self, *shape: int) -> Tensor:
        return self.randn(*shape).to(
            memory_format=torch.channels_last if self.channels_last else torch.contiguous_format
        )


@dataclass(frozen=True)
class Problem:
    """The functions all take `inputs()`, and every floating-point input is differentiated."""

    inputs: Callable[[], tuple[Any, ...]]
    ours: Function
    experts: dict[str, Function]  # timed eager and compiled
    peers: dict[str, Function] = field(default_factory=dict)  # timed as they come
    operations: tuple[float, float] = (0, 0)  # of the matrix products, forward and backward
    rereads_input: bool = True  # whether the backward pass cannot do without the first input
    differentiable: bool = True


def _for_each_maximum(function: Function, **options: Any) -> dict[str, Function]:
    return {name: partial(function, maximum=maximum, **options) for name, maximum in baselines.MAXIMA.items()}


def multi_excite(
    place: Placement, batch: int, channels: int, height: int, width: int, gates: int = 2, pool: Any = None,
    complementary: bool = False,
) -> Problem:  # fmt: skip
    hidden = max(channels // 16, 1)
    options: dict[str, Any] = {"complementary": complementary, "pool": pool}

    def inputs() -> tuple[Tensor, ...]:
        w1, w2 = (
            place.randn(gates, hidden, channels, scale=channels**-0.5),
            place.randn(gates, channels, hidden, scale=hidden**-0.5),
        )
        return (
            place.maps(batch, channels, height, width),
            w1,
            place.randn(gates, hidden),
            w2,
            place.randn(gates, channels),
        )

    layer = SEModule(channels, rd_channels=hidden)

    def timm_se(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
        weights = {
            "fc1.weight": w1[0, ..., None, None],
            "fc1.bias": b1[0],
            "fc2.weight": w2[0, ..., None, None],
            "fc2.bias": b2[0],
        }
        return torch.func.functional_call(layer, weights, x)[:, None]

    experts = _for_each_maximum(baselines.multi_excite, **options)
    flops = 4 * batch * gates * hidden * channels
    return Problem(
        inputs,
        partial(ops.multi_excite, **options),
        experts if pool == "max" else {"formula": experts["max"]},
        {"timm SEModule": timm_se} if gates == 1 and pool is None else {},
        (flops, 2 * flops),
        rereads_input=pool is None,
    )


def cross_channel_max_pool(
    place: Placement, batch: int, channels: int, height: int, width: int, groups: int
) -> Problem:
    return Problem(
        lambda: (place.maps(batch, channels, height, width),),
        partial(ops.cross_channel_max_pool, num_groups=groups),
        _for_each_maximum(baselines.cross_channel_max_pool, groups=groups),
        rereads_input=False,
    )


def mutual_channel_loss(place: Placement, batch: int, channels: int, height: int, width: int, groups: int) -> Problem:
    mask = (torch.rand(channels, device=place.device) < 0.5).float()
    sizes = torch.tensor(ops.group_sizes(channels, groups), device=place.device)
    return Problem(
        lambda: (place.maps(batch, channels, height, width), torch.randint(groups, (batch,), device=place.device)),
        partial(ops.mutual_channel_loss, num_classes=groups, mask=mask),
        _for_each_maximum(baselines.mutual_channel_loss, mask=mask, sizes=sizes),
    )


def bilinear_pool(place: Placement, batch: int, channels: int, height: int, width: int) -> Problem:
    flops = 2 * batch * channels**2 * height * width
    return Problem(
        lambda: (place.maps(batch, channels, height, width).relu(),),
        ops.bilinear_pool,
        {"formula": baselines.bilinear_pool, "one product": lambda x: baselines.OneProductBackward.apply(x)},
        operations=(flops / 2, flops),
    )


def bilinear_pool_of_two(place: Placement, batch: int, channels: int, height: int, width: int, others: int) -> Problem:
    flops = 2 * batch * channels * others * height * width
    return Problem(
        lambda: tuple(place.maps(batch, count, height, width).relu() for count in (channels, others)),
        ops.bilinear_pool,
        {"formula": baselines.bilinear_pool},
        operations=(flops, 2 * flops),
    )


def anchor_nms(place: Placement, batch: int, image_size: int, k: int = 6) -> Problem:
    grids = [(-(-image_size // stride),) * 2 for stride in (32, 64, 128)]
    boxes = AnchorGrid()(image_size, grids).float().to(place.device)

    def per_image(scores: Tensor) -> Tensor:
        # Just under 0.25, because torchvision keeps a box at exactly the threshold.
        return torch.stack([torchvision.ops.nms(boxes, row, 0.2499999)[:k] for row in scores.float()])

    return Problem(
        lambda: (place.randn(batch, len(boxes)),),
        partial(ops.anchor_nms, boxes=boxes, k=k, iou_threshold=0.25),
        {
            "formula": partial(baselines.anchor_nms, boxes=boxes, k=k, threshold=0.25),
            "table": partial(baselines.nms_by_table, overlaps=torchvision.ops.box_iou(boxes, boxes) >= 0.25, k=k),
        },
        {"torchvision nms": per_image},
        differentiable=False,
    )


def pairwise_distances(place: Placement, rows: int, columns: int, depth: int, metric: Any = "euclidean") -> Problem:
    flops = 2 * rows * columns * depth
    return Problem(
        lambda: (place.randn(rows, depth), place.randn(columns, depth)),
        partial(ops.pairwise_distances, metric=metric),
        {"formula": partial(baselines.pairwise_distances, metric=metric)},
        operations=(flops, 2 * flops),
    )


def npair_loss(place: Placement, batch: int, branches: int, depth: int) -> Problem:
    flops = 2 * (batch * branches) ** 2 * depth
    return Problem(
        lambda: (place.randn(batch, branches, depth), torch.arange(batch, device=place.device) // 2),
        ops.npair_loss,
        {"formula": baselines.npair_loss},
        operations=(flops / 2, flops),
    )


def crop_regions(place: Placement, batch: int, height: int, width: int, regions: int, size: int) -> Problem:
    def inputs() -> tuple[Tensor, Tensor]:
        extent = torch.tensor([width, height])
        sides = (extent * (0.15 + 0.6 * torch.rand(batch, regions, 2))).long() + 1
        corners = (torch.rand(batch, regions, 2) * (extent - sides)).long()
        return place.maps(batch, 3, height, width), torch.cat([corners, corners + sides], 2).to(place.device)

    def roi_align(images: Tensor, boxes: Tensor) -> Tensor:
        # Widened by half a step, so that its bin centres are the samples with corners aligned.
        first, last = boxes[..., :2] + 0.5, boxes[..., 2:] - 0.5
        margin = (last - first) / (2 * (size - 1))
        rois = list(torch.cat([first - margin, last + margin], 2))
        crops = torchvision.ops.roi_align(images.float(), rois, size, sampling_ratio=1, aligned=True)
        return crops.to(images.dtype).unflatten(0, (batch, regions))

    return Problem(
        inputs,
        partial(ops.crop_regions, size=size),
        {
            "grid": partial(baselines.crop_by_grid, size=size),
            "products": partial(baselines.crop_by_products, size=size),
        },
        {"torchvision roi_align": roi_align},
        rereads_input=False,
    )


def attention_rollout(place: Placement, batch: int, layers: int, heads: int, tokens: int, depth: int = 64) -> Problem:
    return Problem(
        lambda: tuple([place.randn(batch, tokens, heads, depth).transpose(1, 2) for _ in range(layers)] for _ in "qk"),
        ops.attention_rollout,
        {"matrix chain": baselines.rollout_by_matrices, "row": baselines.rollout_by_row},
        operations=(2 * batch * heads * (layers - 1) * tokens**2 * depth, 0),
        differentiable=False,
    )


PROBLEMS: dict[str, Callable[..., Problem]] = {
    build.__name__: build
    for build in (
        multi_excite,
        cross_channel_max_pool,
        mutual_channel_loss,
        bilinear_pool,
        bilinear_pool_of_two,
        anchor_nms,
        pairwise_distances,
        npair_loss,
        crop_regions,
        attention_rollout,
    )
}
