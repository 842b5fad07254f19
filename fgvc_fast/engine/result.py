"""What a finished run reports."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fgvc_fast.config import TrainConfig
from fgvc_fast.engine.folder import RESULT_FILE, plain_settings
from fgvc_fast.engine.scoring import STANDARD, Score
from fgvc_fast.files import atomic_write
from fgvc_fast.models.saved import MODEL_FILE
from fgvc_fast.validation import InputError, check_format

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    """A finished run. `result.json` holds the same fields.

    Attributes:
        checkpoint: The saved model.
        epoch: The epoch after which the model had these weights: the last, unless `select` is "best".
        split: The split that `top1` refers to: "test", or "validation" if there is no test split.
        scores: By split, then by inference procedure.
        history: Each epoch's mean loss terms and speed, and its score if it was validated.
        config: Every setting, as the recipe completed them.
        data_digest: Recognises the images that the model learnt from.
        environment: Hardware, ranks, total batch, weights, precision and versions.
        notes: What to bear in mind when reading the scores.
        seconds: Wall time from reading the data to the last score, without what a kill lost.
    """

    checkpoint: Path
    epoch: int
    split: str
    scores: dict[str, dict[str, Score]]
    history: list[dict[str, Any]]
    config: TrainConfig
    data_digest: str
    environment: dict[str, Any]
    notes: list[str]
    seconds: float

    @property
    def top1(self) -> float:
        """Top-1 accuracy on `split`, in percent."""
        return self.scores[self.split][STANDARD].top1

    def write(self) -> None:
        """Write the result file beside the model."""
        fields = asdict(self) | {"checkpoint": MODEL_FILE, "config": plain_settings(self.config)}
        record = {"format_version": FORMAT_VERSION, "top1": self.top1, **fields}
        with atomic_write(self.checkpoint.with_name(RESULT_FILE)) as partial:
            partial.write_text(json.dumps(record, indent=2) + "\n")


@contextmanager
def open_result(folder: Path) -> Iterator[dict[str, Any]]:
    """The content of a run's result file. What the block finds missing or malformed in it is reported as bad input."""
    file = folder / RESULT_FILE
    if not file.is_file():
        raise InputError(f"{folder} is not the folder of a finished run: it has no {RESULT_FILE}")
    try:
        record = json.loads(file.read_bytes())
        check_format(record, FORMAT_VERSION)
        yield record
    except (ValueError, KeyError, TypeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"cannot read {file}: {reason}") from None
