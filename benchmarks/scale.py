"""How a run's time and memory up to its first step grow with the numbers of images and classes.

    python -m benchmarks.scale SCRATCH_FOLDER --output benchmarks/results/scale.json

The images and the network are tiny, so that what is measured is the work per file and per class.
"""

import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import jsonargparse
import numpy as np
from PIL import Image

SIZES = ((1_200, 100), (12_000, 100), (120_000, 100), (120_000, 10_000))  # images, classes
SIDE = 32


class FirstStep(Exception):
    """Ends a run."""


def write_images(scratch: Path, images: int, classes: int) -> Path:
    """Class folders of distinct JPEGs. They are links to one pool, which later calls reuse."""
    root, pool = scratch / f"{images}-in-{classes}", scratch / "pool"
    pool.mkdir(parents=True, exist_ok=True)
    for index in range(images):
        original, link = pool / f"{index}.jpg", root / str(index % classes) / f"{index}.jpg"
        if not original.exists():
            Image.fromarray(np.random.default_rng(index).integers(0, 256, (SIDE, SIDE, 3), np.uint8)).save(original)
        if not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            os.link(original, link)
    return root


def start_run(data: Path, cache: Path, out: Path) -> dict[str, float]:
    """Import the library and train for one step. The process must be new."""
    start = time.perf_counter()
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from fgvc_fast.engine import train

    def stop(*_: object) -> None:
        raise FirstStep

    register_optimizer_step_post_hook(stop)
    with suppress(FirstStep):
        train(data=data, cache=cache, out=out, backbone="test_resnet", pretrained=False, image_size=SIDE, device="cpu")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts KiB
    return {"seconds": round(time.perf_counter() - start, 1), "peak_mib": round(peak)}


def measure(data: Path, scratch: Path) -> dict[str, dict[str, float]]:
    """A first run, which decodes every image, and a later one, which finds them cached."""
    with (
        tempfile.TemporaryDirectory(dir=scratch) as name,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes,
    ):
        return {
            run: processes.submit(start_run, data, Path(name, "cache"), Path(name, run)).result()
            for run in ("first_run", "later_run")
        }


def main(scratch: Path, output: Path | None = None) -> None:
    """Measure every size.

    Args:
        scratch: A folder with 1.5 GB of room. The generated images stay in it.
        output: A JSON file for the figures.
    """
    rows = []
    for images, classes in SIZES:
        rows.append({"images": images, "classes": classes, **measure(write_images(scratch, images, classes), scratch)})
        print(rows[-1], flush=True)
    if output:
        import torch  # last: a child process starts with its parent's peak memory

        machine = {"hardware": torch.cpu.get_capabilities().get("cpu_name"), "threads": torch.get_num_threads()}
        output.write_text(json.dumps({"format_version": 1, **machine, "rows": rows}, indent=2) + "\n")


if __name__ == "__main__":
    jsonargparse.auto_cli(main)
