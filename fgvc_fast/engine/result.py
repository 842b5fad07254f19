"""What a run leaves behind: its folder and its result file."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from fgvc_fast.config import TrainConfig
from fgvc_fast.engine.scoring import STANDARD, Score
from fgvc_fast.validation import InputError, build_settings

CONFIG_FILE, MODEL_FILE, RESULT_FILE = "config.yaml", "model.safetensors", "result.json"
FORMAT_VERSION = 1


def _absolute(path: Path) -> str:
    return str(path.expanduser().absolute())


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
        self.checkpoint.with_name(RESULT_FILE).write_text(json.dumps(record, indent=2, default=_absolute) + "\n")


def write_config(config: TrainConfig, folder: Path) -> None:
    """Write the settings that repeat a run, into a new folder and from any working folder."""
    settings = json.loads(json.dumps(asdict(config) | {"out": None}, default=_absolute))
    (folder / CONFIG_FILE).write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")


def read_config(folder: Path) -> TrainConfig | None:
    """The settings of the finished run in `folder`, if there is one."""
    if not (folder / RESULT_FILE).is_file():
        return None
    return build_settings(TrainConfig, json.loads((folder / RESULT_FILE).read_bytes())["config"], "setting")


@contextmanager
def run_folder(config: TrainConfig) -> Iterator[Path]:
    """Hold a folder that no other run has written to or is using. The hold ends with the process, however it ends."""
    numbered = (Path("runs", f"{config.model}-{number}") for number in itertools.count(1))
    for folder in numbered if config.out is None else [config.out.expanduser()]:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder / ".lock").acquire(blocking=False)
        except Timeout:
            continue
        except OSError as error:
            raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from None
        with lock:
            if not any((folder / name).exists() for name in (CONFIG_FILE, MODEL_FILE, RESULT_FILE)):
                yield folder
                return
    files = f"{CONFIG_FILE}, {MODEL_FILE} or {RESULT_FILE}"
    raise InputError(f"{config.out} is in use or already holds a run's {files}; choose another out")
