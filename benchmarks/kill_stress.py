"""Kills runs at random moments, starts them again, and checks that each ends as if it had never been killed.

python -m benchmarks.kill_stress
"""

import json
import logging
import multiprocessing
import random
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

import jsonargparse

from fgvc_fast.data import builtin
from fgvc_fast.engine import train
from fgvc_fast.engine.checkpoint import Checkpoint
from fgvc_fast.engine.folder import RESULT_FILE
from fgvc_fast.engine.metrics import METRICS_FILE
from fgvc_fast.files import PARTIAL_PREFIX
from fgvc_fast.models.saved import MODEL_FILE

# Every kind of state at once: two phases, running centres, random numbers in the objective, and a best epoch.
SETTINGS: dict[str, Any] = {
    "model": "cal",
    "backbone": "test_resnet",
    "pretrained": False,
    "image_size": 64,
    "batch_size": 4,
    "epochs": 4,
    "phases": [{"share": 1, "freeze_backbone": True}, {"share": 3}],
    "select": "best",
    "device": "cpu",
    "log_every": 2,
    "checkpoint_every": 0,  # so that many kills fall inside a write
}
CLASSES, IMAGES = 4, 40


def write_data(folder: Path) -> None:
    """A few generated birds in class folders."""
    for seed in range(IMAGES):
        (folder / str(seed % CLASSES)).mkdir(parents=True, exist_ok=True)
        builtin.draw_bird(seed % CLASSES, seed).save(folder / str(seed % CLASSES) / f"{seed}.png")


def run_for(seconds: float | None, settings: dict[str, Any]) -> bool:
    """Run for at most `seconds`, and return whether that took a SIGKILL. Forking spares each run the imports."""
    process = multiprocessing.get_context("fork").Process(target=train, kwargs=settings)
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise SystemExit(f"the run in {settings['out']} failed")
    return process.exitcode != 0


def outcome(folder: Path) -> tuple[bytes, list[dict[str, Any]]]:
    """The saved model, and every logged figure but the speeds."""
    lines = (folder / METRICS_FILE).read_text().splitlines()
    return (folder / MODEL_FILE).read_bytes(), [json.loads(line) | {"images_per_second": None} for line in lines]


def main(kills: int = 50, seed: int = 0) -> None:
    """Print how the kills fell, or fail at the first thing that is lost.

    Args:
        kills: At least this many, over as many runs as they take.
        seed: Of the moments.
    """
    logging.getLogger("fgvc_fast").setLevel(logging.ERROR)
    chance, killed, in_a_write, runs = random.Random(seed), 0, 0, 0
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        write_data(work / "data")
        settings = SETTINGS | {"data": work / "data", "cache": work / "cache"}
        start = time.perf_counter()
        run_for(None, settings | {"out": work / "whole"})
        duration = time.perf_counter() - start

        while killed < kills:
            runs += 1
            folder, steps = work / f"run {runs}", 0
            while not (folder / RESULT_FILE).exists():
                if run_for(chance.uniform(0, duration / 2), settings | {"out": folder}):
                    killed += 1
                    in_a_write += any(folder.glob(f"{PARTIAL_PREFIX}*"))
                checkpoint = Checkpoint.read(folder, tensors=False)
                before, steps = steps, checkpoint.tally.steps if checkpoint else 0
                if steps < before and not (folder / RESULT_FILE).exists():
                    raise SystemExit(f"kill {killed} took the run back from step {before} to {steps}")
            if outcome(folder) != outcome(work / "whole"):
                raise SystemExit(f"run {runs} ended with other weights or metrics than the one that was not killed")
    print(f"{killed} kills, {in_a_write} with a file half written: all {runs} runs match the uninterrupted one exactly")


if __name__ == "__main__":
    jsonargparse.auto_cli(main)
