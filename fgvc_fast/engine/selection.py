"""Validation during training, and the choice of the epoch that is kept. The reported split has no say in it."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from fgvc_fast.config import TrainConfig
from fgvc_fast.data import DataSet
from fgvc_fast.data.checks import without_copies
from fgvc_fast.engine.scoring import Score
from fgvc_fast.models import Model
from fgvc_fast.models.saved import distinct_state


def reported_split(dataset: DataSet) -> str:
    """The split whose score is the run's result."""
    return "test" if "test" in dataset.held_out else "validation"


def with_watched_split(dataset: DataSet, config: TrainConfig) -> tuple[DataSet, str | None]:
    """The data, and the split that is scored during training, if any.

    That is the validation split, unless there is none or it would choose the model whose score it reports. Then part
    of the training images is set aside.
    """
    if config.select == "last" and config.validate_every is None:
        return dataset, None
    if "validation" in dataset.held_out and (config.select == "last" or reported_split(dataset) == "test"):
        return dataset, "validation"
    name = "selection" if "validation" in dataset.held_out else "validation"
    divided = without_copies(dataset.with_holdout(config.validation_share))
    aside = divided.held_out["validation"]
    note = f"{len(aside)} training images are set aside as the {name} split"
    return replace(divided, held_out={name: aside, **dataset.held_out}, notes=[*divided.notes, note]), name


def data_digest(dataset: DataSet, watched: str | None) -> str:
    """Recognises the images that shape a model, wherever they lie, by their labels and their files' names and sizes."""
    splits = [dataset.train, *([dataset.held_out[watched]] if watched else [])]
    digest = hashlib.sha256(ascii([dataset.classes, *map(len, splits)]).encode())
    for samples in splits:
        for sample in samples:
            facts: list[object] = [sample.label]
            if isinstance(sample.source, Path):
                with suppress(OSError):  # the loader names missing files
                    facts += [sample.source.name, sample.source.stat().st_size]
            digest.update(ascii(facts).encode())
    return digest.hexdigest()


def best_epoch(history: list[dict[str, Any]]) -> int:
    """The validated epoch with the highest top-1; of equals, the last. Before any is validated, 0."""
    scores = [(record["validation"]["top1"], record["epoch"]) for record in history if "validation" in record]
    return max(scores)[1] if scores else 0


class Selection:
    """Scores `split` when it is due, and with `select: best` holds the best epoch's weights on the host."""

    def __init__(
        self, model: Model[Any], config: TrainConfig, split: str | None, score: Callable[[str], Score]
    ) -> None:
        self.model, self.config, self.split, self.score = model, config, split, score
        self.best_weights: dict[str, Tensor] = {}

    def validate(self, epoch: int) -> dict[str, Any] | None:
        """The record of the model's score after `epoch`, if one is due."""
        if self.split is None or (epoch % (self.config.validate_every or 1) and epoch < self.config.epochs):
            return None
        return {"split": self.split, **asdict(self.score(self.split))}

    def keep_if_best(self, history: list[dict[str, Any]]) -> None:
        """Copy the weights, if the epoch that has just ended is the one to keep."""
        if self.config.select == "best" and best_epoch(history) == len(history):
            self.best_weights = {name: value.to("cpu", copy=True) for name, value in distinct_state(self.model).items()}
