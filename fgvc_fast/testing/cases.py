"""Calls of each op on random inputs of a given shape."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fgvc_fast import ops

Arguments = tuple[Any, ...]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    """Calling it on `arguments()` calls the op."""

    op: str
    name: str
    make: Callable[[], Arguments]  # float64 arguments
    options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.op}-{self.name}"

    def __call__(self, *arguments: Any) -> Any:
        options = tree_map_only(Tensor, lambda t: t.to(tree_leaves(arguments)[0].device), self.options)
        return getattr(ops, self.op)(*arguments, **options)

    def arguments(
        self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32, channels_last: bool = False
    ) -> Arguments:
        """Drawn anew on the host, so that a seed gives the same ones for every device."""

        def place(tensor: Tensor) -> Tensor:
            tensor = tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)
            return tensor.to(memory_format=torch.channels_last) if channels_last and tensor.ndim == 4 else tensor

        return tree_map_only(Tensor, place, self.make())


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


def excite(shape: Shape, gates: int, width: int, **options: Any) -> Case:
    channels = shape[1]

    def make() -> Arguments:
        w1, w2 = randn(gates, width, channels) * channels**-0.5, randn(gates, channels, width) * width**-0.5
        return randn(*shape) + randn(*shape[:2], 1, 1), w1, randn(gates, width), w2, randn(gates, channels)

    return Case("multi_excite", f"{shape}-{gates}x{width}-{options}", make, options)


def group_max(shape: Shape, groups: int) -> Case:
    return Case("cross_channel_max_pool", f"{shape}-{groups}", lambda: (randn(*shape), groups))


def mutual_channel(shape: Shape, classes: int, masked: bool = True) -> Case:
    options = {"mask": torch.arange(shape[1]) % 3 > 0} if masked else {}
    make = lambda: (2 * randn(*shape), torch.randint(classes, shape[:1]), classes)  # noqa: E731
    return Case("mutual_channel_loss", f"{shape}-{classes}-{masked}", make, options)


def bilinear(shape: Shape, other_channels: int | None = None) -> Case:
    shapes = [shape] if other_channels is None else [shape, (shape[0], other_channels, *shape[2:])]
    # Signed, but each channel keeps its sign: the gradient is ill-conditioned where a sum of products cancels.
    make = lambda: tuple((randn(*each).abs() + 0.1) * randn(*each[:2], 1, 1).sign() for each in shapes)  # noqa: E731
    return Case("bilinear_pool", f"{shape}-{other_channels}", make)


def smooth_gate(means: Tensor) -> Tensor:
    return 1 + (means + means.roll(1, 1)) / 4  # saves no tensor, so hooks on those cannot change its rounding


def batch_norm(shape: Shape, *, adds: bool = False, training: bool = True, **options: Any) -> Case:
    channels = shape[1]
    if not training:
        running = torch.linspace(0.5, 2, channels)
        options |= {"training": False, "running_mean": running - 1, "running_var": running}

    def make() -> Arguments:
        x = 2 * randn(*shape) + randn(*shape[:2], 1, 1)
        return x, randn(channels), randn(channels), *[randn(*shape)] * adds

    return Case("fused_batch_norm", f"{shape}-{adds}-{'-'.join(options)}", make, options)


def random_boxes(*shape: int, low: int = 0, high: int = 40, largest: int = 30) -> Tensor:
    corners = torch.randint(low, high, (*shape, 2))
    return torch.cat([corners, corners + torch.randint(1, largest, (*shape, 2))], -1)


def nms(batch: int, anchors: int, k: int, threshold: float) -> Case:
    make = lambda: (randn(batch, anchors), random_boxes(anchors).double(), k, threshold)  # noqa: E731
    return Case("anchor_nms", f"{batch}x{anchors}-{k}", make)


def distances(metric: str, depth: int, *rows: int) -> Case:
    make = lambda: tuple(randn(count, depth) for count in rows)  # noqa: E731
    return Case("pairwise_distances", f"{metric}-{rows}x{depth}", make, {"metric": metric})


def npair(shape: Shape, **options: Any) -> Case:
    make = lambda: (randn(*shape) * shape[2] ** -0.25, torch.randint(shape[0] // 3 + 2, shape[:1]))  # noqa: E731
    return Case("npair_loss", f"{shape}-{options}", make, options)


def crop(shape: Shape, regions: int, size: int) -> Case:
    side = max(shape[2:])
    make = lambda: (randn(*shape), random_boxes(shape[0], regions, low=-3, high=side // 2, largest=side), size)  # noqa: E731
    return Case("crop_regions", f"{shape}-{regions}-{size}", make)


def squares(batch: int, size: int, dtype: torch.dtype = torch.float32) -> Case:
    def make() -> Arguments:
        widths = size + torch.randint(9, (batch,))
        corners = torch.randint(size * size + 1, (batch,))
        flips = torch.arange(batch) + 1
        count = int((corners + (size - 1) * widths + size).max())  # one square ends with the last pixel
        windows = torch.stack([corners, widths, flips % 2, flips // 2 % 2], 1)
        return torch.randint(256, (count, 3), dtype=torch.uint8), windows, size

    options: dict[str, Any] = {} if dtype is torch.uint8 else {"mean": (124, 116.5, 104), "std": (58, 57.1, 60)}
    return Case("crop_normalize", f"{batch}x{size}-{dtype}", make, options | {"dtype": dtype})


def rollout(layers: int, shape: Shape, **options: Any) -> Case:
    make = lambda: tuple([1.5 * randn(*shape) for _ in range(layers)] for _ in "qk")  # noqa: E731
    return Case("attention_rollout", f"{layers}x{shape}-{options}", make, options)


def convolution(shape: Shape, outputs: int, taps: int, **options: Any) -> Case:
    return Case(
        "conv2d", f"{shape}-{outputs}-{taps}", lambda: (randn(*shape), randn(outputs, shape[1], taps, taps)), options
    )


def attention(shape: Shape) -> Case:
    return Case("self_attention", str(shape), lambda: tuple(randn(*shape) for _ in "qkv"))
