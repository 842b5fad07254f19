"""Clocks, memory gauges and the hardware's ceilings."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from fgvc_fast.config import TrainConfig
from fgvc_fast.engine.environment import versions
from fgvc_fast.engine.runtime import Runtime
from fgvc_fast.ops import build_info

Call = Callable[[], object]
SAMPLE_SECONDS = 0.01  # short calls are repeated for this long, and averaged


def _seconds(call: Call, repeats: int, device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def time_interleaved(
    calls: dict[str, Call], device: str, budget: float = 0.6, turns: tuple[int, int] = (3, 7)
) -> dict[str, list[float]]:
    """The quartiles of each call's seconds. The calls take turns, so that a noisy moment costs all of them alike.

    Each gets `turns[0]`, one that is near the fastest `turns[1]`, and a cheap one up to 15.
    """
    estimates = {name: _seconds(call, 1, device) for name, call in calls.items()}
    fastest = min(estimates.values())
    repeats = {name: max(int(SAMPLE_SECONDS / estimate), 1) for name, estimate in estimates.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(15):
        for name, call in calls.items():
            spent = turn * estimates[name] * repeats[name]
            if turn < turns[0] or spent < budget / len(calls) or (turn < turns[1] and estimates[name] < 3 * fastest):
                samples[name].append(_seconds(call, repeats[name], device))
    return {name: statistics.quantiles(values, method="inclusive") for name, values in samples.items()}


def graph_replay(call: Call, repeats: int) -> Call:
    """`repeats` calls as one CUDA graph, whose time is the device's alone."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(repeats):
            call()
    return graph.replay


def peak_bytes(call: Call, device: str) -> int:
    """The most memory that the call adds. On the CPU it is resident pages, so the kernels' own scratch counts."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def high_water_mark() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the mark
    before = high_water_mark()
    call()
    return high_water_mark() - before


def _best_seconds(calls: dict[str, Call], device: str) -> float:
    for call in calls.values():
        call()
    return min(quartiles[1] for quartiles in time_interleaved(calls, device).values())


@cache
def copy_rate(device: str) -> float:
    """Bytes read plus written per second, by a copy too large for any cache."""
    source = torch.ones(2**26, device=device)
    target = torch.empty_like(source)
    calls: dict[str, Call] = {"copy": lambda: target.copy_(source), "negate": lambda: torch.neg(source, out=target)}
    return 2 * source.nbytes / _best_seconds(calls, device)


@cache
def matrix_rate(device: str, dtype: torch.dtype) -> float:
    """Operations per second of torch's faster route: a product, or the same work as a 1×1 convolution."""
    side = 8192 if device == "cuda" else 2048
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    calls: dict[str, Call] = {"product": lambda: a @ b}
    if device == "cpu":  # cuDNN would use TF32
        maps = a.view(2, side // 64, 32, side).permute(0, 3, 1, 2)
        calls["convolution"] = lambda: F.conv2d(maps, b[..., None, None])
    seconds = _best_seconds(calls, device)
    if device == "cuda" and dtype is torch.float32:  # three TF32 products are as accurate, and may be faster
        matmul = torch.backends.cuda.matmul
        previous, matmul.fp32_precision = matmul.fp32_precision, "tf32"
        seconds = min(seconds, 3 * _best_seconds(calls, device))
        matmul.fp32_precision = previous
    return 2 * side**3 / seconds


def describe(device: str, dtypes: tuple[str, ...]) -> dict[str, Any]:
    """The hardware, its ceilings and the versions."""
    hardware = Runtime.choose(TrainConfig(device=device)).describe()
    return {
        **{key: hardware[key] for key in ("device", "hardware", "threads")},
        "instruction_set": build_info()["instruction set"],
        "torch_instruction_set": torch.backends.cpu.get_cpu_capability(),
        "versions": versions(),
        "copy_bytes_per_second": copy_rate(device),
        "operations_per_second": {d: matrix_rate(device, getattr(torch, d)) for d in dtypes},
    }
