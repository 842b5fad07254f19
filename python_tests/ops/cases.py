"""Calls of every op, and the comparison with the float64 reference that the tests share."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fgvc_fast import ops


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    make: Callable[[], tuple]  # float64 arguments
    options: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.op}-{self.name}"

    def __call__(self, *arguments):
        options = tree_map_only(torch.Tensor, lambda t: t.to(tree_leaves(arguments)[0].device), self.options)
        return getattr(ops, self.op)(*arguments, **options)

    def arguments(self, device="cpu", dtype=torch.float32, channels_last=False):
        def place(tensor):
            tensor = tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)
            return tensor.to(memory_format=torch.channels_last) if channels_last and tensor.ndim == 4 else tensor

        return tree_map_only(torch.Tensor, place, self.make())


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def excite(shape, gates, width, **options):
    channels = shape[1]

    def make():
        w1, w2 = randn(gates, width, channels) * channels**-0.5, randn(gates, channels, width) * width**-0.5
        return randn(*shape) + randn(*shape[:2], 1, 1), w1, randn(gates, width), w2, randn(gates, channels)

    return Case("multi_excite", f"{shape}-{gates}x{width}-{options}", make, options)


def group_max(shape, groups):
    return Case("cross_channel_max_pool", f"{shape}-{groups}", lambda: (randn(*shape), groups))


def mutual_channel(shape, classes, masked=True):
    options = {"mask": torch.arange(shape[1]) % 3 > 0} if masked else {}
    make = lambda: (2 * randn(*shape), torch.randint(classes, shape[:1]), classes)  # noqa: E731
    return Case("mutual_channel_loss", f"{shape}-{classes}-{masked}", make, options)


def bilinear(shape, other_channels=None):
    shapes = [shape] if other_channels is None else [shape, (shape[0], other_channels, *shape[2:])]
    # Signed, but each channel keeps its sign: the gradient is ill-conditioned where a sum of products cancels.
    make = lambda: tuple((randn(*each).abs() + 0.1) * randn(*each[:2], 1, 1).sign() for each in shapes)  # noqa: E731
    return Case("bilinear_pool", f"{shape}-{other_channels}", make)


def smooth_gate(means):
    return 1 + (means + means.roll(1, 1)) / 4  # saves no tensor, so hooks on those cannot change its rounding


def batch_norm(shape, *, adds=False, training=True, **options):
    channels = shape[1]
    if not training:
        running = torch.linspace(0.5, 2, channels)
        options |= {"training": False, "running_mean": running - 1, "running_var": running}

    def make():
        x = 2 * randn(*shape) + randn(*shape[:2], 1, 1)
        return x, randn(channels), randn(channels), *[randn(*shape)] * adds

    return Case("fused_batch_norm", f"{shape}-{adds}-{'-'.join(options)}", make, options)


def random_boxes(*shape, low=0, high=40, largest=30):
    corners = torch.randint(low, high, (*shape, 2))
    return torch.cat([corners, corners + torch.randint(1, largest, (*shape, 2))], -1)


def nms(batch, anchors, k, threshold):
    make = lambda: (randn(batch, anchors), random_boxes(anchors).double(), k, threshold)  # noqa: E731
    return Case("anchor_nms", f"{batch}x{anchors}-{k}", make)


def distances(metric, depth, *rows):
    make = lambda: tuple(randn(count, depth) for count in rows)  # noqa: E731
    return Case("pairwise_distances", f"{metric}-{rows}x{depth}", make, {"metric": metric})


def npair(shape, **options):
    make = lambda: (randn(*shape) * shape[2] ** -0.25, torch.randint(shape[0] // 3 + 2, shape[:1]))  # noqa: E731
    return Case("npair_loss", f"{shape}-{options}", make, options)


def crop(shape, regions, size):
    side = max(shape[2:])
    make = lambda: (randn(*shape), random_boxes(shape[0], regions, low=-3, high=side // 2, largest=side), size)  # noqa: E731
    return Case("crop_regions", f"{shape}-{regions}-{size}", make)


def squares(batch, size, dtype=torch.float32):
    def make():
        widths = size + torch.randint(9, (batch,))
        corners = torch.randint(size * size + 1, (batch,))
        flips = torch.arange(batch) + 1
        count = (corners + (size - 1) * widths + size).max()  # one square ends with the last pixel
        windows = torch.stack([corners, widths, flips % 2, flips // 2 % 2], 1)
        return torch.randint(256, (count, 3), dtype=torch.uint8), windows, size

    options = {} if dtype is torch.uint8 else {"mean": (124, 116.5, 104), "std": (58, 57.1, 60)}
    return Case("crop_normalize", f"{batch}x{size}-{dtype}", make, options | {"dtype": dtype})


def rollout(layers, shape, **options):
    make = lambda: tuple([1.5 * randn(*shape) for _ in range(layers)] for _ in "qk")  # noqa: E731
    return Case("attention_rollout", f"{layers}x{shape}-{options}", make, options)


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


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def run(call, arguments, upstream=lambda grad: grad):
    """The outputs, then the gradient of every floating-point argument for a seeded upstream gradient."""
    arguments = tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), arguments)
    outputs = tree_leaves(call(*arguments))
    if not outputs[0].requires_grad:
        return outputs
    generator = torch.Generator().manual_seed(1)
    # Exact in every dtype.
    grads = [upstream((torch.randint(1, 64, out.shape, generator=generator) / 16 - 2.03125).to(out)) for out in outputs]
    inputs = [leaf for leaf in tree_leaves(arguments) if is_float(leaf)]
    return [*(out.detach() for out in outputs), *torch.autograd.grad(outputs, inputs, grads)]


def relative_error(actual, exact):
    # A loss is a difference of terms near 1, so one that is exactly 0 still carries their rounding error.
    scale = max(exact.norm().item(), 0.1 if exact.ndim == 0 else 1e-3)
    return (actual.double() - exact).norm().item() / scale


def assert_matches_reference(call, arguments, actual=None):
    """float32 results are within 1e-5 of float64; others within four times what the reference loses in their dtype."""
    actual = run(call, arguments) if actual is None else actual
    with ops.use_backend("reference"):
        exact = run(call, tree_map_only(torch.Tensor, lambda t: t.double() if is_float(t) else t, arguments))
        rounded = run(call, arguments)
    for index, (ours, truth, theirs) in enumerate(zip(actual, exact, rounded, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if not is_float(truth):
            assert torch.equal(ours, truth)
        else:
            assert relative_error(ours, truth) <= max(4 * relative_error(theirs, truth), 1e-5), f"result {index}"
