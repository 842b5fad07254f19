"""A run's folder, and the settings that it keeps."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from fgvc_fast.config import TrainConfig
from fgvc_fast.engine.metrics import METRICS_FILE, holds_other_metrics
from fgvc_fast.files import PARTIAL_PREFIX, atomic_write
from fgvc_fast.models.saved import MODEL_FILE
from fgvc_fast.validation import InputError

CONFIG_FILE, RESULT_FILE, CHECKPOINT_FILE = "config.yaml", "result.json", "checkpoint.safetensors"
PYTHON_DATA = Path("/<a torch Dataset>")  # stands for such data in stored settings


def plain_settings(config: TrainConfig) -> dict[str, Any]:
    """The settings as JSON's types, with paths that hold from any working folder."""
    return json.loads(json.dumps(asdict(config), default=lambda path: str(path.expanduser().absolute())))


def stored_data(config: TrainConfig) -> Path | None:
    """Where the run's data lie, or None for the built-in ones."""
    if config.data == PYTHON_DATA:
        raise InputError("this run's data were a torch Dataset, which is not stored; pass it again as data, in Python")
    return config.data


def write_config(config: TrainConfig, folder: Path) -> None:
    """Write the settings that repeat a run, into a new folder."""
    with atomic_write(folder / CONFIG_FILE) as partial:
        partial.write_text(yaml.safe_dump(plain_settings(config) | {"out": None}, sort_keys=False), encoding="utf-8")


def _is_available(folder: Path, named: bool) -> bool:
    """Whether a run may start there, or else go on there, which it does only in a folder that the user named."""
    if (folder / CHECKPOINT_FILE).exists():
        return named and not (folder / RESULT_FILE).exists()
    # A run that ended before its first checkpoint left only metrics, which give way to another try in a named folder.
    metrics = holds_other_metrics(folder) if named else (folder / METRICS_FILE).exists()
    return not metrics and not any((folder / name).exists() for name in (CONFIG_FILE, MODEL_FILE, RESULT_FILE))


@contextmanager
def run_folder(config: TrainConfig) -> Iterator[Path]:
    """Hold a folder that no run has finished in or is using. The hold ends with the process, however it ends."""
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
            if _is_available(folder, named=config.out is not None):
                for left_by_a_kill in folder.glob(f"{PARTIAL_PREFIX}*.safetensors"):
                    left_by_a_kill.unlink()
                yield folder
                return
    files = f"{CONFIG_FILE}, {METRICS_FILE}, {MODEL_FILE} or {RESULT_FILE}"
    raise InputError(f"{config.out} is in use or already holds a run's {files}; choose another out")
