"""Checks that decode nothing, so that every run can afford them before its first step."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fgvc_fast.data.dataset import DataSet, Sample
from fgvc_fast.validation import InputError


class Place(NamedTuple):
    """A sample and the split that it is in."""

    split: str
    sample: Sample


def places(dataset: DataSet) -> list[Place]:
    """Every sample, from training to test."""
    return [Place(split, sample) for split, samples in dataset.splits.items() for sample in samples]


def describe(group: Iterable[Place], dataset: DataSet) -> str:
    """Each sample's source, split and class."""
    return ", ".join(f"{sample.source} ({split}, {dataset.classes[sample.label]!r})" for split, sample in group)


def alike(group: Iterable[Place], key: Callable[[Sample], Hashable]) -> list[list[Place]]:
    """The sets of two or more that share a key. A sample whose key is None, or cannot be read, is in none."""
    found = defaultdict(list)
    for place in group:
        with suppress(OSError):
            if (value := key(place.sample)) is not None:
                found[value].append(place)
    return [members for members in found.values() if len(members) > 1]


def crosses_splits(group: list[Place]) -> bool:
    return len({place.split for place in group}) > 1


def crosses_classes(group: list[Place]) -> bool:
    return len({place.sample.label for place in group}) > 1


def class_faults(dataset: DataSet) -> Iterator[str]:
    """What keeps these classes from being learnt."""
    if len(dataset.classes) < 2:
        yield f"training needs at least two classes, found {dataset.classes}"
    trained = {sample.label for sample in dataset.train}
    elsewhere = {sample.label: sample.source for samples in dataset.held_out.values() for sample in samples}
    for label, name in enumerate(dataset.classes):
        if label not in trained:
            example = f", but is the class of {elsewhere[label]}" if label in elsewhere else ""
            yield f"class {name!r} has no training images{example}"


def missing_files(dataset: DataSet) -> list[str]:
    """A fault for each listed file that is not there."""
    sources = [sample.source for samples in dataset.splits.values() for sample in samples]
    return [f"image {file} is missing" for file in sources if isinstance(file, Path) and not os.path.isfile(file)]


def listed_twice(dataset: DataSet) -> list[str]:
    """A fault for each image that is listed in two splits or under two labels."""
    groups = alike(places(dataset), lambda sample: sample.source)
    conflicts = [group for group in groups if crosses_splits(group) or crosses_classes(group)]
    return [f"one image is listed as {describe(group, dataset)}" for group in conflicts]


def refuse(dataset: DataSet) -> None:
    """Raise one error that names the first few faults, if there are any, with the notes that may explain them."""
    if faults := [*class_faults(dataset), *listed_twice(dataset), *missing_files(dataset)]:
        others = [f"and {len(faults) - 3} more, which `fgvc-fast check-data` lists"] if len(faults) > 3 else []
        raise InputError("; ".join(faults[:3] + others + dataset.notes))


def _size(sample: Sample) -> int | None:
    return (sample.source.stat().st_size or None) if isinstance(sample.source, Path) else None


def _middle(sample: Sample) -> bytes:
    with open(str(sample.source), "rb", buffering=0) as file:
        file.seek(file.seek(0, os.SEEK_END) // 2)
        return file.read(64)


def _digest(sample: Sample) -> bytes:
    with open(str(sample.source), "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def copies_across_splits(dataset: DataSet) -> list[list[Place]]:
    """The sets of files in several splits that have the same bytes. Few files are ever read in full."""
    groups = [places(dataset)]
    for key in (_size, _middle, _digest):
        groups = [same for group in groups for same in alike(group, key) if crosses_splits(same)]
    return groups


def without_copies(dataset: DataSet, *, keep: bool = False) -> DataSet:
    """Score no copy of a training image, and validate on no copy of a test image. With `keep`, only note them."""
    groups = copies_across_splits(dataset)
    if not groups:
        return dataset
    example = f"the same file is {describe([groups[0][0], groups[0][-1]], dataset)}"
    if keep:
        note = f"the official splits share {len(groups)} images, which stay in them: {example}"
        return replace(dataset, notes=[*dataset.notes, note])
    dropped = {
        place
        for group in groups
        for place in group
        if place.split != ("train" if group[0].split == "train" else "test")
    }
    splits = {
        split: [sample for sample in samples if (split, sample) not in dropped]
        for split, samples in dataset.splits.items()
    }
    counts = " and ".join(f"{n} {split}" for split, n in sorted(Counter(place.split for place in dropped).items()))
    note = f"{counts} images are not scored, being copies of images in another split: {example}"
    dataset = DataSet.of(dataset.name, dataset.classes, splits, [*dataset.notes, note])
    if not dataset.held_out:
        raise InputError(f"every held-out image is a copy of a training image: {example}")
    return dataset
