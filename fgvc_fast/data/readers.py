"""Chooses the reader that fits a folder."""

from pathlib import Path

from fgvc_fast.data.builtin import builtin_dataset
from fgvc_fast.data.cub import find_cub, read_cub
from fgvc_fast.data.dataset import DataSet
from fgvc_fast.data.folders import read_folders
from fgvc_fast.validation import InputError

DEFAULT_HOLDOUT = 0.2


def read_dataset(root: Path | None, holdout: float | None = None) -> DataSet:
    """List the images under `root`, or the built-in ones.

    With `holdout`, or when the data have no split to score on, part of the training images becomes one.
    """
    if root is None:
        dataset = builtin_dataset()
    elif not (root := root.expanduser()).is_dir():
        raise InputError(f"data folder {root} does not exist or is not a folder")
    elif cub := find_cub(root):
        dataset = read_cub(cub)
    else:
        dataset = read_folders(root)
    if holdout is None and dataset.held_out:
        return dataset
    return dataset.with_holdout(holdout or DEFAULT_HOLDOUT)
