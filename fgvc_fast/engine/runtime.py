"""The device, and the choices that follow from it."""

import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Self

import nvtx
import torch

from fgvc_fast.config import TrainConfig
from fgvc_fast.devices import open_device, usable_cores
from fgvc_fast.engine.ranks import launched_by_torchrun

MAX_DEFAULT_WORKERS = 8


def nvtx_range(name: str) -> AbstractContextManager[object]:
    """A named range on Nsight's timeline. It costs next to nothing when no profiler is attached."""
    return nvtx.annotate(name, domain="fgvc_fast")


def _device_of_rank(name: str | None) -> torch.device:
    """Under `torchrun`, each rank takes its own GPU."""
    if launched_by_torchrun() and name in (None, "cuda") and torch.cuda.is_available():
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    return open_device(name)


def _can_run_triton(device: torch.device) -> bool:
    """Whether it is a GPU for which `torch.compile` can generate code."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0) and bool(find_spec("triton"))


def _fastest_dtype(device: torch.device) -> torch.dtype:
    """A 16-bit type if the hardware multiplies one itself. Emulated, they are slower than float32."""
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if capability >= (8, 0) else torch.float16 if capability >= (7, 0) else torch.float32
    capabilities = torch.cpu.get_capabilities()
    has_bfloat16 = device.type == "cpu" and (capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return torch.bfloat16 if has_bfloat16 else torch.float32


@dataclass(frozen=True)
class Runtime:
    """Where and how a run computes. `dtype` is that of convolutions and matrix products."""

    device: torch.device
    dtype: torch.dtype
    compile: bool
    cuda_graphs: bool
    workers: int

    @classmethod
    def choose(cls, config: TrainConfig) -> Self:
        """Settle what the configuration leaves to the hardware."""
        device = _device_of_rank(config.device)
        on_gpu = device.type == "cuda"
        compile = _can_run_triton(device) if config.compile is None else config.compile
        spare_cores = max(usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1, 0)
        default_workers = min(spare_cores, MAX_DEFAULT_WORKERS) if device.type != "cpu" else 0
        return cls(
            device,
            dtype=_fastest_dtype(device) if config.precision == "auto" else getattr(torch, config.precision),
            compile=compile,
            cuda_graphs=on_gpu and compile and config.cuda_graphs,
            workers=default_workers if config.workers is None else config.workers,
        )

    @property
    def divergence_advice(self) -> str:
        """What to change when values stop being finite."""
        return "try a lower lr and head_lr" + (", or precision float32" if self.dtype == torch.float16 else "")

    def autocast(self) -> torch.autocast:
        """The context in which forward passes run."""
        reduced = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if reduced else None, enabled=reduced)

    def seed(self, value: int) -> None:
        """Seed this device and the host. `torch.manual_seed` visits every kind of device, too slowly for each step."""
        torch.default_generator.manual_seed(value)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(value)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """On a GPU, make it the current one and let cuDNN time its algorithms, which pays as shapes never change."""
        with ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
                torch.backends.cudnn.benchmark = True
            yield

    def describe(self) -> dict[str, str | int | bool]:
        """What a result file records about the hardware and its use."""
        processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        return {
            "device": str(self.device),
            "hardware": torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else processor,
            "threads": torch.get_num_threads(),
            "precision": str(self.dtype).removeprefix("torch."),
            "compiled": self.compile,
            "cuda_graphs": self.cuda_graphs,
            "workers": self.workers,
        }
