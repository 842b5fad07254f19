"""Compiles every GPU kernel that the models launch, and checks its spills and shared memory. It needs no GPU.

python -m benchmarks.compile_kernels [--models '[cse,baran]'] [--architectures '[90]'] [--output FILE]
"""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jsonargparse
import torch
import triton
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import fgvc_fast
from benchmarks.absent_gpu import Launch, compiling_for, on_fake_cuda, resource_usage
from fgvc_fast import _C, ops, recipes
from fgvc_fast.config import TrainConfig
from fgvc_fast.engine.scoring import procedures_of
from fgvc_fast.engine.step import _freeze
from fgvc_fast.nn import fuse_blocks

FORMAT_VERSION = 1
CLASSES = {"cub": 200, "cars": 196, "dogs": 120, "aircraft": 100, "flowers": 102}

Calls = dict[str, tuple[str, Any]]  # an op's name and its (arguments, options), under their description


@dataclass(frozen=True)
class Outline:
    """All of a tensor that can decide which kernel runs."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    requires_grad: bool

    @staticmethod
    def of(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return torch.sigmoid if callable(value) else value  # which gate it is makes no difference
        offset, needed = int(value.storage_offset()) % 16, value.requires_grad and torch.is_grad_enabled()
        return Outline(tuple(value.shape), value.stride(), offset, value.dtype, needed)

    def empty(self) -> Tensor:
        """Its pages are never touched, so its size costs nothing."""
        size = self.offset + 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        memory = torch.empty(size, dtype=self.dtype)
        return memory.as_strided(self.shape, self.strides, self.offset).requires_grad_(self.requires_grad)


def _use(config: TrainConfig, classes: int, dtype: torch.dtype) -> None:
    """Load a batch, then train on it in each phase, evaluate it, and predict it in float32."""
    size, count = config.image_size, config.batch_size
    with torch.device("meta"):
        model = fgvc_fast.create_model(
            config.model, classes, backbone=config.backbone, pretrained=False, image_size=size, **config.options
        )
        objective = fuse_blocks(model.objective().to(memory_format=torch.channels_last))
    with on_fake_cuda(objective, dtype):
        targets = torch.zeros(count, dtype=torch.int64, device="cuda")

        def load(dtype: torch.dtype, pixels: int = 2**20) -> Tensor:
            pictures = torch.empty(pixels, 3, dtype=torch.uint8, device="cuda")
            return ops.crop_normalize(pictures, targets.new_zeros(count, 4), size, dtype=dtype)

        for each in (torch.uint8, dtype, torch.float32):
            load(each, pixels=2**31)  # a whole data set on the GPU needs a 64-bit count
        load(torch.uint8)
        for phase in config.phases:
            model.backbone.requires_grad_(not phase.freeze_backbone)
            _freeze(model, config)
            objective(load(dtype), targets)
        with torch.no_grad():
            for procedure in procedures_of(model.eval()).values():
                procedure(load(torch.float32))
            torch.set_autocast_enabled("cuda", False)
            model(load(torch.float32))


def gather(configs: list[TrainConfig], classes: int, dtype: torch.dtype) -> Calls:
    """The distinct calls of Triton ops that these runs make."""
    calls: Calls = {}

    def record(name: str, op: Any, *arguments: Any, **options: Any) -> Any:
        call = name, tree_map(Outline.of, (arguments, options))
        calls[repr(call)] = call
        return op(*arguments, **options)

    names = [name for name in ops.describe_backends() if name != "anchor_nms"]
    with mock.patch.dict(vars(ops), {name: partial(record, name, getattr(ops, name)) for name in names}):
        for config in configs:
            _use(config, classes, dtype)
    return calls


def compile_calls(calls: Calls, architecture: int) -> list[Launch]:
    """The distinct kernels of these calls and of their backward passes."""
    with compiling_for(architecture) as launches:
        for name, outlines in calls.values():
            arguments, options = tree_map_only(Outline, Outline.empty, outlines)
            outputs = tree_leaves(getattr(ops, name)(*arguments, **options))
            if outputs[0].requires_grad:
                inputs = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor) and leaf.requires_grad]
                torch.autograd.grad(outputs, inputs, [torch.empty_like(out) for out in outputs])
    return list({launch["binary"]: launch for launch in launches if launch["kernel"] != "library"}.values())


def main(
    models: list[str] | None = None,
    architectures: tuple[int, ...] = (80, 89, 90, 120),
    dataset: str = "cub",
    precision: str = "bfloat16",
    output: Path | None = None,
) -> None:
    """Compile the kernels of training, evaluation and prediction, with the loader's and the fused blocks'.

    A kernel that needs more shared memory than the smallest card has raises, as it would on that card.

    Args:
        models: Which models, each at its recipes' backbones and image size. Without it, all.
        architectures: Compute capabilities, without the dot.
        dataset: Chooses the recipes and the number of classes: cub, cars, dogs, aircraft or flowers.
        precision: Of training and evaluation.
        output: A JSON file for the figures.
    """
    models = models or fgvc_fast.list_models()
    configs = [recipes.resolve({"model": m, "recipe": r}, dataset) for m in models for r in ("default", "paper")]
    calls = gather(configs, CLASSES[dataset], getattr(torch, precision))
    print(f"Triton {triton.__version__}, {len(calls)} distinct calls\n")
    print("| Architecture | Kernels | Most registers | Most shared memory, KiB | Spilling |\n|---|--:|--:|--:|--:|")
    records, faults = [], []
    for architecture in architectures:
        kernels = compile_calls(calls, architecture)
        spilling = [kernel for kernel in kernels if kernel["spilled_bytes"]]
        most = {key: max(kernel[key] for kernel in kernels) for key in ("registers", "shared_bytes")}
        records.append({"architecture": architecture, "kernels": len(kernels), **most, "spilling": len(spilling)})
        faults += [f"sm_{architecture}: {k['kernel']} {k['constants']} spills {k['spilled_bytes']} B" for k in spilling]
        cells = (len(kernels), most["registers"], round(most["shared_bytes"] / 1024), len(spilling))
        print(f"| sm_{architecture} | {' | '.join(map(str, cells))} |", flush=True)

    nms = resource_usage(_C.__file__) if _C.cuda_version else {}
    print(f"\nanchor_nms, as built: {', '.join(nms) or 'without nvcc'}")
    faults += [f"{name}: anchor_nms spills" for name, usage in nms.items() if usage["spilled_bytes"]]
    if output:
        header = {"format_version": FORMAT_VERSION, "torch": torch.__version__, "triton": triton.__version__}
        settings = {"models": models, "dataset": dataset, "precision": precision}
        output.write_text(json.dumps(header | settings | {"records": records, "anchor_nms": nms}, indent=2) + "\n")
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    jsonargparse.auto_cli(main)
