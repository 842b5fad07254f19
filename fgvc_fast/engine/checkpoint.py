"""The state of an unfinished run: one safetensors file with a JSON header. Reading it runs no code from it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError
from torch import Tensor

from fgvc_fast import __version__
from fgvc_fast.config import MACHINE_SETTINGS, TrainConfig
from fgvc_fast.engine.folder import CHECKPOINT_FILE, plain_settings
from fgvc_fast.engine.progress import Tally
from fgvc_fast.models.saved import read_tensors, write_tensors
from fgvc_fast.validation import InputError

HEADER_KEY = "fgvc_fast_checkpoint"
FORMAT_VERSION = 1
TENSOR_GROUPS = ("objective", "optimizer", "best", "average")


@dataclass(frozen=True)
class Identity:
    """What makes two runs the same one: their settings, as plain values, and the digest of their data."""

    settings: dict[str, Any]
    data: str

    def difference(self, other: Self) -> str | None:
        """The first thing in which this run differs from `other`, in words. Settings of the machine do not count."""
        for name, default in plain_settings(TrainConfig()).items():
            ours, theirs = self.settings.get(name, default), other.settings.get(name, default)
            if ours != theirs and name not in MACHINE_SETTINGS:
                return f"{name} {json.dumps(ours)}, not {json.dumps(theirs)}"
        return None if self.data == other.data else "other images or labels"


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Report whatever is wrong with the checkpoint in `folder` as bad input."""
    try:
        yield
    except (OSError, ValueError, TypeError, KeyError, SafetensorError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"cannot resume from {folder / CHECKPOINT_FILE}: {reason}") from error


@dataclass
class Checkpoint:
    """All that a run needs to go on. Phase, rates, sampler and random state follow from the seed and `tally.steps`.

    Attributes:
        identity: Whose checkpoint it is.
        environment: What the run was last computed on.
        notes: What has happened to it so far.
        seconds: How long it has run.
        tally: Its steps and losses.
        metrics_size: Bytes of the metrics file up to this step.
        scaler: The state of float16's loss scaling.
        objective: The model's state, with training-only state such as class centres.
        optimizer: The optimiser's state. Empty between phases.
        best: The best epoch's weights, with `select: best`.
        average: The mean of the weights so far, during the steps that are averaged.
    """

    identity: Identity
    environment: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    tally: Tally = field(default_factory=Tally)
    metrics_size: int = 0
    scaler: dict[str, Any] = field(default_factory=dict)
    objective: dict[str, Tensor] = field(default_factory=dict)
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    best: dict[str, Tensor] = field(default_factory=dict)
    average: dict[str, Tensor] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        """Take the place of the folder's checkpoint, unless a tensor is not finite."""
        header = vars(self) | {"identity": asdict(self.identity), "tally": asdict(self.tally)}
        tensors = {
            f"{group}/{name}": value.cpu() for group in TENSOR_GROUPS for name, value in header.pop(group).items()
        }
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise FloatingPointError(
                    f"{name} is not finite after step {self.tally.steps}; try a lower lr and head_lr"
                )
        versions = {"format_version": FORMAT_VERSION, "library_version": __version__}
        write_tensors(folder / CHECKPOINT_FILE, tensors, HEADER_KEY, versions | header)

    @classmethod
    def read(cls, folder: Path, tensors: bool = True) -> Self | None:
        """The folder's checkpoint, if it has one, with or without its tensors."""
        if not (folder / CHECKPOINT_FILE).exists():
            return None
        with reading(folder):
            header, mapped = read_tensors(folder / CHECKPOINT_FILE, HEADER_KEY, FORMAT_VERSION)
            del header["format_version"], header["library_version"]
            groups: dict[str, dict[str, Tensor]] = {group: {} for group in TENSOR_GROUPS}
            for entry, tensor in mapped.items() if tensors else ():
                group, _, name = entry.partition("/")
                groups[group][name] = tensor.clone()  # or it would be a view of the whole mapped file
            header |= {"identity": Identity(**header["identity"]), "tally": Tally(**header["tally"]), **groups}
            return cls(**header)
