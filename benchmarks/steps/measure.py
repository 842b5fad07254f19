"""Checks that one model's sides agree, then times their training steps and inference."""

import copy
import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._inductor import config as inductor
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.convolutions import WINOGRAD_SHARE
from benchmarks.ops import machine
from benchmarks.steps.literal import literal_copy, literal_ops
from fgvc_fast import ops, recipes
from fgvc_fast.config import Phase, TrainConfig
from fgvc_fast.engine import step as step_module
from fgvc_fast.engine.compilation import compiler_settings
from fgvc_fast.engine.runtime import Runtime
from fgvc_fast.engine.step import TrainStep
from fgvc_fast.models import Model, create_model
from fgvc_fast.ops.conv2d import CHANNEL_MULTIPLE, has_kernel

CLASSES = 200
TURNS = {"training": (2, 5), "inference": (3, 11)}  # of a side that is over three times slower, and of the others
TOLERANCE = 1e-2  # of the features' norm; a GPU's float32 convolutions round to TF32


@dataclass
class Side:
    """One way to run a model."""

    model: Model[Any]
    config: TrainConfig
    runtime: Runtime
    images: Tensor
    context: Callable[[], AbstractContextManager[None]] = nullcontext

    def training(self) -> machine.Call:
        step = TrainStep(self.model.objective().to(self.runtime.device), self.config, Phase(), self.runtime)
        targets = torch.arange(len(self.images), device=self.images.device) // 2

        def call() -> None:
            with self.context():
                step(self.images, targets, lr_factor=0)  # all the work, and every side keeps the same weights

        return call

    def inference(self, compiled: bool) -> machine.Call:
        """Freezing lets the compiler fold BatchNorm and pack the weights once."""
        network = torch.compile(self.model.eval(), dynamic=False) if compiled else self.model.eval()

        def call() -> None:
            with self.context(), torch.no_grad(), self.runtime.autocast(), inductor.patch(freezing=True):
                network(self.images)

        return call


def _sides(config: TrainConfig) -> dict[str, Side]:
    runtime = Runtime.choose(config)
    model = create_model(
        config.model,
        CLASSES,
        backbone=config.backbone,
        pretrained=False,
        image_size=config.image_size,
        **config.options,
    ).to(runtime.device)
    images = torch.randn(config.batch_size, 3, config.image_size, config.image_size, device=runtime.device)
    published = replace(runtime, dtype=torch.float32, compile=False, cuda_graphs=False)
    sides = {"published": Side(literal_copy(model), config, published, images, literal_ops)}
    model = model.to(memory_format=torch.channels_last)
    packed = images.to(runtime.dtype, memory_format=torch.channels_last)
    sides["expert"] = Side(
        literal_copy(model), config, replace(runtime, compile=True, cuda_graphs=False), packed, literal_ops
    )
    sides["ours"] = Side(model, config, runtime, packed)

    with torch.no_grad():
        actual = model.eval().features(images[:1].contiguous(memory_format=torch.channels_last))
        with literal_ops():
            expected = sides["published"].model.eval().features(images[:1])
    if not (error := (actual - expected).norm() / expected.norm()) < TOLERANCE:
        raise AssertionError(f"our features differ from the literal model's by {error:.2g}")
    return sides


def _products(out: Any, weight: Any, movement: Any, groups: int, winograd: bool) -> float:
    """The operations of one direction of a convolution. `movement` is its strides, paddings and dilations."""
    by_tiles = winograd and groups == 1 and weight[1] % CHANNEL_MULTIPLE == weight[0] % CHANNEL_MULTIPLE == 0
    by_tiles = by_tiles and tuple(weight[2:]) == (3, 3) and set(itertools.chain(*movement)) == {1}
    return 2 * math.prod(out) * math.prod(weight[1:]) * (WINOGRAD_SHARE if by_tiles else 1)


def _convolution_formulas(winograd: bool) -> dict[Any, Callable[..., int]]:
    """Torch's own counts know nothing of Winograd's method, and forget the groups in the backward pass."""

    def forward(_: Any, weight: Any, __: Any, *arguments: Any, out_shape: Any) -> int:
        return round(_products(out_shape, weight, arguments[:3], arguments[5], winograd))

    def backward(grad: Any, _: Any, weight: Any, __: Any, *arguments: Any, out_shape: Any) -> int:
        needed = sum(arguments[6][:2])
        return round(needed * _products(grad, weight, arguments[:3], arguments[5], winograd))

    return {torch.ops.aten.convolution: forward, torch.ops.aten.convolution_backward: backward}


def _operations(ours: Side) -> dict[str, int]:
    """Of the convolutions and matrix products in our formulas, counted without computing them."""
    objective = copy.deepcopy(ours.model).objective().to("meta")
    images = ours.images.to("meta", torch.float32)
    with ops.use_backend("reference"):
        formulas = _convolution_formulas(winograd=ours.images.is_cpu and has_kernel(ours.runtime.dtype))
        with FlopCounterMode(display=False, custom_mapping=formulas) as training:
            objective.train()(images, torch.zeros(len(images), dtype=torch.int64, device="meta")).loss.backward()
        with FlopCounterMode(display=False, custom_mapping=formulas) as inference, torch.no_grad():
            objective.model.eval()(images)
    return {"training": training.get_total_flops(), "inference": inference.get_total_flops()}


def _phases(call: machine.Call, device: str) -> dict[str, float]:
    """Seconds in each of the trainer's named ranges."""
    seconds, synchronize = {}, torch.get_device_module(device).synchronize

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        synchronize()
        start = time.perf_counter()
        yield
        synchronize()
        seconds[name] = time.perf_counter() - start

    with mock.patch.object(step_module, "nvtx_range", timed):
        call()
    return seconds


def measure(settings: dict[str, Any], check_only: bool = False) -> dict[str, Any]:
    """Quartiles of seconds, and the peak bytes that a call adds, by mode and side."""
    torch.manual_seed(0)
    config = recipes.resolve(settings | {"frozen_stages": 0, "frozen_statistics": False}, "cub")
    sides = _sides(config)
    runtime = sides["ours"].runtime
    device = runtime.device.type
    record = {key: getattr(config, key) for key in ("model", "backbone", "options", "image_size", "batch_size")}
    if check_only:
        sides = {name: side for name, side in sides.items() if side.runtime.compile}

    with runtime.activate(), compiler_settings(config):
        for mode in ("training", "inference"):
            calls = {
                name: side.training() if mode == "training" else side.inference(compiled=name == "expert")
                for name, side in sides.items()
            }
            for name, call in calls.items():  # compiles, and makes the optimiser's state
                if device == "cuda" or name != "published":
                    call()
            if check_only:
                continue
            # The second call records any CUDA graph. Replays allocate nothing, so they would show no memory.
            peaks = {name: machine.peak_bytes(call, device) for name, call in calls.items()}
            record[mode] = {"peak_bytes": peaks, "seconds": machine.time_interleaved(calls, device, turns=TURNS[mode])}
            if mode == "training":
                record[mode]["phases"] = _phases(calls["ours"], device)
    if not check_only:
        for mode, operations in _operations(sides["ours"]).items():
            record[mode]["operations"] = operations
    return record
