"""A run's figures as they come: JSON Lines, and TensorBoard if asked for."""

import json
import os
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fgvc_fast.validation import InputError

METRICS_FILE, TENSORBOARD_FOLDER = "metrics.jsonl", "tensorboard"
FORMAT_VERSION = 1
LINE_START = b'{"format_version": %d, "event": ' % FORMAT_VERSION


def check_tensorboard() -> None:
    """Refuse a run that asks for TensorBoard without having it."""
    if find_spec("tensorboard") is None:
        raise InputError("the tensorboard setting needs its package: pip install tensorboard")


def holds_other_metrics(folder: Path) -> bool:
    """Whether a run would overwrite a metrics file that no run has written."""
    if not (folder / METRICS_FILE).exists():
        return False
    with (folder / METRICS_FILE).open("rb") as file:
        return not LINE_START.startswith(file.read(len(LINE_START)))


def _scalars(tag: str, figures: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in figures.items():
        if isinstance(value, Mapping):
            yield from _scalars(f"{tag}/{name}", value)
        elif isinstance(value, float):
            yield f"{tag}/{name}", value


class MetricsLog:
    """Appends to the logs in `folder`, after dropping what came later than `step` and the first `size` bytes."""

    def __init__(self, folder: Path, tensorboard: bool, step: int = 0, size: int = 0) -> None:
        self._file = (folder / METRICS_FILE).open("ab")
        self._file.truncate(min(size, self._file.tell()))
        self._board: Any = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(folder / TENSORBOARD_FOLDER, purge_step=step + 1)

    def write(self, event: str, step: int, epoch: int, **figures: Any) -> None:
        """Add one line."""
        record = {"format_version": FORMAT_VERSION, "event": event, "step": step, "epoch": epoch, **figures}
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()
        if self._board:
            group = "/".join([event, *(value for value in figures.values() if isinstance(value, str))])
            for tag, value in _scalars(group, figures):
                self._board.add_scalar(tag, value, step)

    def sync(self) -> int:
        """Put everything on the disk, and return the size that a resumed run continues from."""
        if self._board:
            self._board.flush()
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        """Close the logs."""
        if self._board:
            self._board.close()
        self._file.close()
