"""Chooses the reader that fits the data, and makes the checks that come before a run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from fgvc_fast.data import checks
from fgvc_fast.data.builtin import builtin_dataset
from fgvc_fast.data.dataset import DataSet
from fgvc_fast.data.folders import files_in, read_folders, walk_images
from fgvc_fast.data.official import EXPECTED, find_official
from fgvc_fast.data.table import TABLE_SUFFIXES, read_table
from fgvc_fast.data.torch_datasets import read_torch_datasets
from fgvc_fast.validation import InputError

DEFAULT_HOLDOUT = 0.2

Source = str | Path | Dataset[Any] | Mapping[str, Dataset[Any]] | None


def _read_folder(root: Path) -> DataSet:
    if official := find_official(root):
        return official.reader(official.folder)
    tables = files_in(root, TABLE_SUFFIXES)
    hint = f"to take the labels from {tables[0]}, give that file as the data" if tables else None
    if not hint and not any(walk_images(root)):
        raise InputError(f"found no images under {root}; expected a folder per class, or official files: {EXPECTED}")
    try:
        dataset = read_folders(root)
    except InputError as error:
        raise InputError(f"{error}; {hint}" if hint else str(error)) from None
    return replace(dataset, notes=[*dataset.notes, f"the classes are the folders' names; {hint}"]) if hint else dataset


def list_dataset(source: Source) -> DataSet:
    """The images as the source gives them, unchecked. Without splits, all are in `train`."""
    if source is None:
        return builtin_dataset()
    if not isinstance(source, str | Path):
        return read_torch_datasets(source)
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"data {path} does not exist")
    return _read_folder(path) if path.is_dir() else read_table(path)


def read_dataset(source: Source, holdout: float | None = None) -> DataSet:
    """List the images of a run, and make the checks that need no decoding.

    Args:
        source: A folder, a CSV file, a `Dataset` of (image, label), such data sets by split name, or None for the
            built-in images.
        holdout: Share of the training images to score on, in place of the data's own held-out splits. Data that
            have none get `DEFAULT_HOLDOUT`.
    """
    return prepare_splits(list_dataset(source), holdout)


def prepare_splits(dataset: DataSet, holdout: float | None = None) -> DataSet:
    """What `read_dataset` makes of the images that `list_dataset` gave."""
    if not dataset.train:
        raise InputError(f"the data have no training split, only {' and '.join(dataset.held_out)}")
    if holdout:
        dataset = replace(dataset, held_out={})
    checks.refuse(dataset)
    if dataset.held_out:
        return checks.without_copies(dataset, keep=dataset.is_published)
    return checks.without_copies(dataset.with_holdout(holdout or DEFAULT_HOLDOUT))
