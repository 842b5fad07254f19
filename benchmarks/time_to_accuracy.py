"""Seconds of the whole command, start-up and decoding included, to a top-1 of 66% on 20 species of CUB-200-2011.

    python -m benchmarks.time_to_accuracy path/to/CUB_200_2011

Each side gets the fewest epochs with which the mean of three seeds is that high.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Any

import jsonargparse

from benchmarks.cub20 import build_subset
from benchmarks.plain_loop import SIZE
from fgvc_fast.config import TrainConfig
from fgvc_fast.engine.environment import versions
from fgvc_fast.engine.result import RESULT_FILE
from fgvc_fast.engine.runtime import Runtime

BACKBONE, TARGET, SEEDS, MAX_EPOCHS = "resnet50.tv_in1k", 66.0, (0, 1, 2), 10


def run(side: str, data: Path, epochs: int, seed: int) -> tuple[float, float]:
    """The test top-1 and the seconds of one new process, whose caches start empty."""
    with tempfile.TemporaryDirectory() as scratch:
        ours = f"fgvc_fast train --backbone={BACKBONE} --image_size={SIZE} --epochs={epochs} --seed={seed}".split()
        commands: dict[str, list[Any]] = {
            "plain loop": ["benchmarks.plain_loop", data, BACKBONE, str(epochs), str(seed)],
            "fgvc-fast": [*ours, "--data", data, "--out", Path(scratch, "run")],
        }
        variables = os.environ | {"FGVC_FAST_CACHE": f"{scratch}/images", "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/code"}
        start = time.perf_counter()
        printed = subprocess.check_output([sys.executable, "-m", *commands[side]], env=variables)
        seconds = time.perf_counter() - start
        if side == "plain loop":
            return float(printed), seconds
        return json.loads(Path(scratch, "run", RESULT_FILE).read_text())["scores"]["test"]["standard"]["top1"], seconds


def climb(side: str, data: Path, first_epochs: int) -> list[dict[str, Any]]:
    """The runs with more and more epochs, up to the first that reach the target."""
    attempts = []
    for epochs in range(first_epochs, MAX_EPOCHS + 1):
        top1, seconds = zip(*(run(side, data, epochs, seed) for seed in SEEDS), strict=True)
        attempts.append(
            {"epochs": epochs, "top1": [round(t, 2) for t in top1], "seconds": [round(s, 1) for s in seconds]}
        )
        print(side, attempts[-1], flush=True)
        if mean(top1) >= TARGET:
            return attempts
    raise SystemExit(f"error: {side} does not reach {TARGET}% in {MAX_EPOCHS} epochs")


def main(
    cub: Path, first_epochs: tuple[int, int] = (1, 2), work: Path = Path("runs/accuracy"), output: Path | None = None
) -> None:
    """Time a plain loop and our default recipe to the same accuracy.

    Args:
        cub: An official copy of CUB-200-2011.
        first_epochs: The shortest runs to try, ours and the plain loop's.
        work: Where the subset is kept.
        output: A JSON file for the figures.
    """
    build_subset(cub, data := work / "cub20")
    sides = {
        side: climb(side, data, first) for side, first in zip(("fgvc-fast", "plain loop"), first_epochs, strict=True)
    }
    ours, plain = (mean(attempts[-1]["seconds"]) for attempts in sides.values())
    print(f"{ours:.0f} s against {plain:.0f} s: {plain / ours:.2f}×")
    if output:
        environment = Runtime.choose(TrainConfig()).describe() | {"versions": versions()}
        output.write_text(json.dumps({"environment": environment, "attempts": sides}, indent=2) + "\n")


if __name__ == "__main__":
    jsonargparse.auto_cli(main)
