"""What every reader returns."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from PIL import Image

from fgvc_fast.data.decode import read_image
from fgvc_fast.validation import InputError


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


def indices_by_class(labels: Iterable[int]) -> list[list[int]]:
    """The positions of each label that occurs, in the order of the labels."""
    found = defaultdict(list)
    for index, label in enumerate(labels):
        found[label].append(index)
    return [found[label] for label in sorted(found)]


@dataclass(frozen=True)
class DataSet:
    """Labelled images. `name` selects recipe rules; `held_out` maps "validation" and "test" to what is scored."""

    name: str
    classes: list[str]
    train: list[Sample]
    held_out: dict[str, list[Sample]]

    def __post_init__(self) -> None:
        if len(self.classes) < 2:
            raise InputError(f"training needs at least two classes, found {self.classes}")
        trained = {sample.label for sample in self.train}
        if empty := [name for label, name in enumerate(self.classes) if label not in trained]:
            raise InputError(f"class {empty[0]!r} has no training images ({len(empty)} such classes)")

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
