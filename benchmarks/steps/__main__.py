"""python -m benchmarks.steps [--models '[cse,baran]'] [--output FILE]"""

from pathlib import Path
from typing import Any, Literal

import jsonargparse
import torch

import fgvc_fast
from benchmarks.ops import machine
from benchmarks.ops.report import describe_machine, write_results
from benchmarks.steps import report
from benchmarks.steps.measure import measure
from fgvc_fast.allocator import keep_freed_memory
from fgvc_fast.config import DEFAULT_IMAGE_SIZE, TrainConfig
from fgvc_fast.engine.runtime import Runtime

FORMAT_VERSION = 1
PAPER_OPTIONS = {"baran": {"resnext29": True}}  # every other model's default backbone is its paper's
HEAVY = ("baran", "cal", "transfg", "trs_deit")  # as published, these need gigabytes for each image
BATCH_SIZES = {"cpu": 4, "cuda": 16}


def main(
    models: list[str] | None = None,
    batch_size: int | None = None,
    image_size: int = DEFAULT_IMAGE_SIZE,
    backbone: str | None = None,
    device: Literal["cpu", "cuda"] = "cuda" if torch.cuda.is_available() else "cpu",
    check_only: bool = False,
    output: Path | None = None,
) -> None:
    """Check, then time, each model's training step and inference against PyTorch, with random weights.

    Args:
        models: Which models. Without it, all.
        batch_size: Without it, 4 on a CPU and 16 on a GPU, and half as many for the heaviest models.
        image_size: Side of the images.
        backbone: Without it, each paper's.
        device: Without it, a GPU if there is one.
        check_only: Compile and check without timing, which fills the compiler's cache.
        output: A JSON file for the figures, rewritten after each model.
    """
    keep_freed_memory()
    precision = str(Runtime.choose(TrainConfig(device=device)).dtype).removeprefix("torch.")
    header = {"format_version": FORMAT_VERSION, "seed": 0, **machine.describe(device, (precision,))}
    rates = header["operations_per_second"]
    print(describe_machine(header), report.HEADERS["training"], sep="\n\n")
    records: list[dict[str, Any]] = []
    for name in models or fgvc_fast.list_models():
        batch = batch_size or BATCH_SIZES[device] // (2 if name in HEAVY else 1)
        settings = {"model": name, "backbone": backbone, "image_size": image_size, "batch_size": batch}
        record = measure(settings | {"options": PAPER_OPTIONS.get(name, {}), "device": device}, check_only)
        if not check_only:
            records.append(record)
            machine.matrix_rate.cache_clear()  # a ceiling, so a busy moment must not set it
            rates[precision] = max(rates[precision], machine.matrix_rate(device, getattr(torch, precision)))
            report.set_floors(records, rates[precision])
            print(report.row(record, "training"), flush=True)
            if output:
                write_results(output, header, records)
    print("\nInference:", report.table(records, "inference"), sep="\n\n")


if __name__ == "__main__":
    jsonargparse.auto_cli(main)
