"""The device, and the choices that follow from it."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Self

import nvtx
import torch

from fgvc_fast.config import TrainConfig
from fgvc_fast.validation import InputError

MAX_DEFAULT_WORKERS = 8


def nvtx_range(name: str) -> AbstractContextManager[object]:
    """A named range on Nsight's timeline. It costs next to nothing when no profiler is attached."""
    return nvtx.annotate(name, domain="fgvc_fast")


def _open_device(name: str | None) -> torch.device:
    try:
        probe = torch.zeros(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu"))
        probe.item()  # fails on a device that cannot compute
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from None
    return probe.device


def _has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


@dataclass(frozen=True)
class Runtime:
    """Where and how a run computes."""

    device: torch.device
    bfloat16: bool
    compile: bool
    workers: int

    @classmethod
    def choose(cls, config: TrainConfig) -> Self:
        """Settle what the configuration leaves to the hardware."""
        device = _open_device(config.device)
        on_gpu = device.type == "cuda"
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        default_workers = min(cores - 1, MAX_DEFAULT_WORKERS) if device.type != "cpu" else 0
        return cls(
            device,
            bfloat16=_has_bfloat16(device) if config.precision == "auto" else config.precision == "bfloat16",
            compile=on_gpu if config.compile is None else config.compile,
            workers=default_workers if config.workers is None else config.workers,
        )

    @property
    def dtype(self) -> torch.dtype:
        """What convolutions and matrix products compute in."""
        return torch.bfloat16 if self.bfloat16 else torch.float32

    def autocast(self) -> torch.autocast:
        """The context in which forward passes run."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """On a GPU, make it the current one and let cuDNN time its algorithms, which pays as shapes never change."""
        if self.device.type != "cuda":
            yield
            return
        previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            with torch.cuda.device(self.device):
                yield
        finally:
            torch.backends.cudnn.benchmark = previous

    def describe(self) -> dict[str, str | int | bool]:
        """What a result file records about the hardware and its use."""
        processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        return {
            "device": str(self.device),
            "hardware": torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else processor,
            "threads": torch.get_num_threads(),
            "precision": "bfloat16" if self.bfloat16 else "float32",
            "compiled": self.compile,
            "workers": self.workers,
        }
