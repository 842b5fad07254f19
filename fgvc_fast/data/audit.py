"""The full check of a data set, which decodes every image."""

import hashlib
from collections import Counter
from typing import NamedTuple

import torch
from tqdm import tqdm

from fgvc_fast.data.checks import alike, class_faults, crosses_classes, crosses_splits, describe, places
from fgvc_fast.data.dataset import DataSet, Sample
from fgvc_fast.data.read_ahead import read_ahead
from fgvc_fast.validation import InputError


class Report(NamedTuple):
    """What `audit` found. `counts` holds the images of each class by split."""

    counts: dict[str, Counter[int]]
    faults: list[str]
    notes: list[str]


def _pixel_digest(sample: Sample) -> bytes | InputError:
    try:
        picture = sample.picture()
    except InputError as error:
        return InputError(str(error))  # without the traceback, which holds the image
    return repr(picture.size).encode() + hashlib.sha256(picture.tobytes()).digest()


def audit(dataset: DataSet) -> Report:
    """Find every unreadable image, and every picture that is in two splits or two classes, whatever its format."""
    everything = places(dataset)
    samples = [sample for _, sample in everything]
    outcomes = read_ahead(_pixel_digest, samples, torch.get_num_threads(), 4 * torch.get_num_threads())
    progress = tqdm(outcomes, "reading images", len(samples), leave=False, disable=None)
    digests = dict(zip(samples, progress, strict=True))

    faults = list(class_faults(dataset)) if dataset.train else []
    faults += [str(error) for error in digests.values() if isinstance(error, InputError)]
    notes = list(dataset.notes) if dataset.train else [*dataset.notes, "there is no training split"]
    # Published results include the official sets' few duplicates, so nobody should remove them.
    conflicts = notes if dataset.is_published else faults
    for group in alike([place for place in everything if isinstance(digests[place.sample], bytes)], digests.get):
        if crosses_splits(group):
            conflicts.append(f"one picture is in several splits: {describe(group, dataset)}")
        elif crosses_classes(group):
            conflicts.append(f"one picture has several labels: {describe(group, dataset)}")
        else:
            notes.append(f"one picture is repeated: {describe(group, dataset)}")
    counts = {split: Counter(sample.label for sample in members) for split, members in dataset.splits.items()}
    return Report(counts, faults, notes)
