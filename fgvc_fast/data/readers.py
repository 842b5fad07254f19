"""Chooses the reader that fits the data, and makes the checks that come before a run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from fgvc_fast.data import checks
from fgvc_fast.data.builtin import builtin_dataset
from fgvc_fast.data.cub import find_cub, read_cub
from fgvc_fast.data.dataset import DataSet
from fgvc_fast.data.folders import read_folders
from fgvc_fast.data.torch_datasets import read_torch_datasets
from fgvc_fast.validation import InputError

DEFAULT_HOLDOUT = 0.2

Source = str | Path | Dataset[Any] | Mapping[str, Dataset[Any]] | None


def list_dataset(source: Source) -> DataSet:
    """The images as the source gives them, unchecked. Without splits, all are in `train`."""
    if source is None:
        return builtin_dataset()
    if not isinstance(source, str | Path):
        return read_torch_datasets(source)
    root = Path(source).expanduser()
    if not root.is_dir():
        raise InputError(f"data folder {root} does not exist or is not a folder")
    if cub := find_cub(root):
        return read_cub(cub)
    return read_folders(root)


def read_dataset(source: Source, holdout: float | None = None) -> DataSet:
    """List the images of a run, and make the checks that need no decoding.

    Args:
        source: A folder, a CSV file, a `Dataset` of (image, label), such data sets by split name, or None for the
            built-in images.
        holdout: Share of the training images to score on, in place of the data's own held-out splits. Data that
            have none get `DEFAULT_HOLDOUT`.
    """
    dataset = list_dataset(source)
    if not dataset.train:
        raise InputError(f"the data have no training split, only {' and '.join(dataset.held_out)}")
    if holdout:
        dataset = replace(dataset, held_out={})
    checks.refuse([*checks.class_faults(dataset), *checks.listed_twice(dataset), *checks.missing_files(dataset)])
    if dataset.held_out:
        return checks.without_copies(dataset, keep=dataset.name != "other")
    return checks.without_copies(dataset.with_holdout(holdout or DEFAULT_HOLDOUT))
