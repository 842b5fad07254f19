"""python -m benchmarks.convolutions [--output FILE]: `ops.conv2d` against torch's, forward + backward, on the CPU."""

import itertools
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any, Literal, NamedTuple

import jsonargparse
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.ops import machine
from benchmarks.ops.report import Record, describe_machine, write_results
from fgvc_fast import ops
from fgvc_fast.allocator import keep_freed_memory
from fgvc_fast.ops.conv2d import has_kernel

FORMAT_VERSION = 1
WINOGRAD_SHARE = 16 / 36
ROTATED_BYTES = 64 << 20  # of inputs, so that no call finds its own in a cache
TOLERANCES = {"float32": 1e-4, "bfloat16": 1e-2}  # of each result's norm

Precision = Literal["float32", "bfloat16"]


class Layer(NamedTuple):
    batch: int
    inputs: int
    outputs: int
    side: int
    taps: int
    stride: int = 1

    @property
    def kind(self) -> str:
        return "strided" if self.stride > 1 else f"{self.taps}×{self.taps}"


def layers() -> list[Layer]:
    """Each stage of ResNet-50 for 4 images of 448 pixels and for one of 224, and seven other shapes."""
    found = []
    for (batch, size), width in itertools.product(((4, 448), (1, 224)), (64, 128, 256, 512)):
        side, wide = 16 * size // width, 4 * width
        found += [
            Layer(batch, *shape) for shape in ((wide, width, side, 1), (width, width, side, 3), (width, wide, side, 1))
        ]
        if width > 64:
            found += [Layer(batch, width, width, 2 * side, 3, 2), Layer(batch, 2 * width, wide, 2 * side, 1, 2)]
    others = [
        (32, 96, 160, 19, 3),
        (3, 32, 32, 150, 3),
        (7, 640, 320, 9, 3),
        (16, 384, 1536, 14, 1),
        (5, 32, 192, 75, 1),
    ]
    return found + [Layer(*shape) for shape in [*others, (8, 192, 384, 28, 1, 2), (6, 96, 224, 45, 5, 2)]]


def _as_product(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return F.linear(x.permute(0, 2, 3, 1), weight.flatten(1)).permute(0, 3, 1, 2)


def speed_up(record: Record) -> float:
    medians = {side: quartiles[1] for side, quartiles in record["seconds"].items()}
    return min(median for side, median in medians.items() if side != "ours") / medians["ours"]


def measure(layer: Layer, precision: Precision) -> Record:
    """Both sides get float32 weights and, in bfloat16, autocast, as in training."""
    dtype = getattr(torch, precision)

    def draw(*shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randn(shape).to(dtype, memory_format=torch.channels_last).requires_grad_()

    x = draw(layer.batch, layer.inputs, layer.side, layer.side, dtype=dtype)
    weight = draw(layer.outputs, layer.inputs, layer.taps, layer.taps, dtype=torch.float32)
    side = (layer.side - 1) // layer.stride + 1
    tensors = (x, weight, draw(layer.batch, layer.outputs, side, side, dtype=dtype))
    copies = 1 + ROTATED_BYTES // sum(each.nbytes for each in tensors)
    rotation = itertools.cycle([[each.detach().clone().requires_grad_() for each in tensors] for _ in range(copies)])

    def side_of(convolve: Callable[..., Tensor]) -> Callable[[], Any]:
        def call() -> tuple[Tensor, ...]:
            x, weight, grad = next(rotation)
            with torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.bfloat16):
                out = convolve(x, weight, None, layer.stride, layer.taps // 2)
            return out, *torch.autograd.grad(out, (x, weight), grad)

        return call

    calls = {"ours": side_of(ops.conv2d), "torch": side_of(F.conv2d)}
    if layer.kind == "1×1":
        calls["product"] = side_of(_as_product)
    for ours, theirs in zip(calls["ours"](), calls["torch"](), strict=True):
        if not (ours.float() - theirs).norm() < TOLERANCES[precision] * theirs.float().norm():
            raise AssertionError(f"our result for {layer} differs from torch's")
    operations = 6 * tensors[2].numel() * weight[0].numel() * (WINOGRAD_SHARE if layer.kind == "3×3" else 1)
    read = x.nbytes * min(layer.taps / layer.stride, 1) ** 2  # twice; its gradient is written whole
    moved = 2 * read + x.nbytes + 3 * (weight.nbytes + tensors[2].nbytes)
    floor = max(operations / machine.matrix_rate("cpu", dtype), moved / machine.copy_rate("cpu"))
    seconds = machine.time_interleaved(calls, "cpu", budget=0.3)
    return {"layer": layer._asdict(), "kind": layer.kind, "dtype": precision, "seconds": seconds, "floor": floor}


def table(records: list[Record]) -> str:
    lines = [
        "| Dtype | Filters | Shapes | Speed-up | Worst | Best | Of the floor's speed |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for dtype, kind in sorted({(record["dtype"], record["kind"]) for record in records}):
        group = [record for record in records if (record["dtype"], record["kind"]) == (dtype, kind)]
        ratios = [speed_up(record) for record in group]
        share = geometric_mean(record["floor"] / record["seconds"]["ours"][1] for record in group)
        cells = [f"{each:.2f}×" for each in (geometric_mean(ratios), min(ratios), max(ratios))]
        lines.append(f"| {dtype} | {kind} | {len(group)} | {' | '.join(cells)} | {share:.0%} |")
    return "\n".join(lines)


def main(dtypes: tuple[Precision, ...] = ("bfloat16", "float32"), output: Path | None = None) -> None:
    """Check, then time, the CPU convolution against torch's.

    Args:
        dtypes: Of the maps.
        output: A JSON file for the figures.
    """
    if missing := [name for name in dtypes if not has_kernel(getattr(torch, name))]:
        raise SystemExit(f"error: our kernel does not run in {missing[0]} on this processor; leave it out of --dtypes")
    keep_freed_memory()
    torch.manual_seed(0)
    header = {"format_version": FORMAT_VERSION, "seed": 0, **machine.describe("cpu", dtypes)}
    records = [measure(layer, precision) for precision in dtypes for layer in layers()]
    print(describe_machine(header), table(records), sep="\n\n")
    if output:
        write_results(output, header, records)


if __name__ == "__main__":
    jsonargparse.auto_cli(main)
