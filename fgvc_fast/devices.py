"""The hardware: the device that a user names, its memory, and the cores."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fgvc_fast.validation import InputError

ALLOCATION_FAILURES = ("out of memory", "can't allocate memory")  # in the words of the GPUs' and the CPU's allocators


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def open_device(name: str | None) -> torch.device:
    """The device `name`, or without one a GPU if there is one. A device that cannot compute is refused."""
    try:
        probe = torch.zeros(1, device=name or default_device())
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from None
    return probe.device


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    """Turn a failed allocation into a `MemoryError` that gives `advice`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(w in str(error) for w in ALLOCATION_FAILURES):
            raise MemoryError(f"out of memory; {advice}") from error
        raise


def usable_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
