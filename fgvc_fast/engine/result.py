"""What a run leaves behind: its folder and its result file."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from fgvc_fast.config import TrainConfig
from fgvc_fast.engine.evaluate import STANDARD, Score
from fgvc_fast.validation import InputError

CONFIG_FILE, MODEL_FILE, RESULT_FILE = "config.yaml", "model.safetensors", "result.json"
FORMAT_VERSION = 1


def _plain(value: Any) -> Any:
    """`value` with paths as text and tuples as lists."""
    return json.loads(json.dumps(value, default=str))


@dataclass(frozen=True)
class Result:
    """A finished run. `result.json` holds the same fields.

    Attributes:
        checkpoint: The saved model, as it was after the last step.
        split: The split that `top1` refers to: "test", or "validation" if there is no test split.
        scores: By split, then by inference procedure.
        history: Each epoch's mean loss terms and speed.
        config: Every setting, as the recipe completed them.
        environment: Hardware, precision and versions.
        notes: What to bear in mind when reading the scores.
        seconds: Wall time from reading the data to the last score.
    """

    checkpoint: Path
    split: str
    scores: dict[str, dict[str, Score]]
    history: list[dict[str, Any]]
    config: TrainConfig
    environment: dict[str, Any]
    notes: list[str]
    seconds: float

    @property
    def top1(self) -> float:
        """Top-1 accuracy on `split`, in percent."""
        return self.scores[self.split][STANDARD].top1

    def write(self) -> None:
        """Write the result file beside the model."""
        record = {"format_version": FORMAT_VERSION, "top1": self.top1, **asdict(self), "checkpoint": MODEL_FILE}
        self.checkpoint.with_name(RESULT_FILE).write_text(json.dumps(_plain(record), indent=2) + "\n")


def _claim(folder: Path, config: TrainConfig) -> bool:
    """Write the configuration into `folder` unless another run has it. Of two runs that race, one succeeds."""
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / MODEL_FILE).exists() or (folder / RESULT_FILE).exists():
        return False
    try:
        with (folder / CONFIG_FILE).open("x", encoding="utf-8") as file:
            yaml.safe_dump(_plain(asdict(config) | {"out": None}), file, sort_keys=False)
    except FileExistsError:
        return False
    return True


@contextmanager
def run_folder(config: TrainConfig) -> Iterator[Path]:
    """Claim a folder that holds no other run. A run that fails before it saves a model gives the folder back."""
    if config.out is None:
        numbered = (Path("runs", f"{config.model}-{number}") for number in itertools.count(1))
        folder = next(folder for folder in numbered if _claim(folder, config))
    elif not _claim(folder := config.out.expanduser(), config):
        files = f"{CONFIG_FILE}, {MODEL_FILE} or {RESULT_FILE}"
        raise InputError(f"{folder} already holds a run's {files}; choose another out, or remove them")
    try:
        yield folder
    finally:
        if not (folder / MODEL_FILE).exists():
            (folder / CONFIG_FILE).unlink(missing_ok=True)
