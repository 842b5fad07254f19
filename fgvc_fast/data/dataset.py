"""What every reader returns."""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

from PIL import Image

from fgvc_fast.data.decode import read_image
from fgvc_fast.validation import InputError

SPLIT_NAMES = {"train": "train(ing|val)?", "validation": "val(id(ation)?)?|eval|dev", "test": "test(ing)?"}


class Sample(NamedTuple):
    """One labelled image: a file, or a function that draws it."""

    source: Path | Callable[[], Image.Image]
    label: int

    def picture(self) -> Image.Image:
        """The upright RGB picture."""
        return read_image(self.source) if isinstance(self.source, Path) else self.source()

    def fingerprint(self) -> str | None:
        """Text that changes whenever the picture may have, or None if that cannot be known without reading it."""
        if not isinstance(self.source, Path):
            return None
        status = self.source.stat()
        return f"{self.source.absolute()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@lru_cache
def split_of(name: str) -> str | None:
    """The split that a name such as `train`, `ValSet` or `cars_test` stands for."""
    patterns = {split: rf"(.*[_ -])?({names})(set|\d+|[_ -].*)?" for split, names in SPLIT_NAMES.items()}
    return next((split for split, pattern in patterns.items() if re.fullmatch(pattern, name, re.I)), None)


def indices_by_class(labels: Iterable[int]) -> list[list[int]]:
    """The positions of each label that occurs, in the order of the labels."""
    found = defaultdict(list)
    for index, label in enumerate(labels):
        found[label].append(index)
    return [found[label] for label in sorted(found)]


@dataclass(frozen=True)
class DataSet:
    """Labelled images.

    Args:
        name: builtin, cub, cars, dogs, aircraft, flowers or other. It selects recipe rules.
        classes: The name of each label.
        train: The training split, or all images of data that have no splits.
        held_out: What is scored, under "validation" and "test".
        notes: What a reader of the scores should know about the data.
    """

    name: str
    classes: list[str]
    train: list[Sample]
    held_out: dict[str, list[Sample]]
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls, name: str, classes: Iterable[str], splits: Mapping[str, list[Sample]], notes: Iterable[str] = ()
    ) -> Self:
        """Make one from samples by split name, of which any may be empty or absent."""
        held_out = {split: splits[split] for split in ("validation", "test") if splits.get(split)}
        return cls(name, list(classes), splits.get("train", []), held_out, list(notes))

    @property
    def is_published(self) -> bool:
        """Whether the splits are ones that others report on, and so must stay whole."""
        return self.name != "other"

    @property
    def splits(self) -> dict[str, list[Sample]]:
        """Every split that has images, from training to test."""
        return ({"train": self.train} if self.train else {}) | self.held_out

    def with_holdout(self, share: float) -> Self:
        """Score on `share` of each class's training images, and on nothing else.

        The choice is the same in every run, so that runs compare. Each class keeps a training image.
        """
        generator = random.Random(0)
        chosen: set[int] = set()
        for members in indices_by_class(sample.label for sample in self.train):
            count = min(max(round(share * len(members)), 1), len(members) - 1)
            chosen.update(generator.sample(members, count))
        if not chosen:
            raise InputError("no image can be held out for scoring: every class has only one")
        train = [sample for index, sample in enumerate(self.train) if index not in chosen]
        return replace(self, train=train, held_out={"validation": [self.train[index] for index in sorted(chosen)]})
