"""A folder per class, with or without split folders above them."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from fgvc_fast.data.dataset import DataSet, Sample
from fgvc_fast.validation import InputError

# Pillow cannot read HEIC or JPEG XL unaided. Listing them makes such a file an error instead of a silent omission.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".jxl"}
)
SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})
SPLIT_NAMES = {"train": "train(ing|val)?", "validation": "val(id(ation)?)?|eval|dev", "test": "test(ing)?"}


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name[0] != "." and path.name not in SYSTEM_FOLDERS)


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _images(folder: Path) -> Iterator[Path]:
    for path in _entries(folder):
        if path.is_dir():
            yield from _images(path)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            yield path


def _split_of(folder: Path) -> str | None:
    """The split that a name such as `train`, `ValSet` or `cars_test` stands for."""
    patterns = {split: rf"(.*[_ -])?({name})(set|\d+|[_ -].*)?" for split, name in SPLIT_NAMES.items()}
    return next((split for split, pattern in patterns.items() if re.fullmatch(pattern, folder.name, re.I)), None)


def _split_folders(root: Path) -> dict[str, Path]:
    """The split folders under `root`, or none if its folders are classes. A layout that could be either is refused."""
    folders = [folder for folder in _subfolders(root) if any(_images(folder))]
    # A class can be named like a split, as "freight_train" is. Images directly in another folder settle it.
    if any(image.parent == folder for folder in folders if not _split_of(folder) for image in _images(folder)):
        return {}
    if "train" not in map(_split_of, folders):
        names = Counter(inner.name for folder in folders for inner in _subfolders(folder))
        if shared := [name for name, count in names.items() if count > 1]:
            raise InputError(
                f"the folders in {root} could be splits or classes, as several hold a folder {shared[0]!r}; "
                "name splits train, val and test, or put images directly in their class's folder"
            )
        return {}
    splits: dict[str, Path] = {}
    for folder in folders:
        split = _split_of(folder)
        if split is None or split in splits:
            raise InputError(f"cannot tell which split {folder} is; keep one folder each for train, val and test")
        splits[split] = folder
    return splits


def _read_split(folder: Path, classes: list[str]) -> list[Sample]:
    label_of = {name: label for label, name in enumerate(classes)}
    samples = []
    for class_folder in _subfolders(folder):
        if class_folder.name not in label_of:
            raise InputError(f"{class_folder} is not a class of the training images")
        samples += [Sample(path, label_of[class_folder.name]) for path in _images(class_folder)]
    if not samples:
        raise InputError(f"found no images in class folders under {folder}; expected {folder / 'CLASS' / 'IMAGE'}")
    return samples


def read_folders(root: Path) -> DataSet:
    """Read `root/CLASS/` or `root/SPLIT/CLASS/`. The training folders, sorted by name, number every split's classes."""
    splits = _split_folders(root)
    train = splits.pop("train", root)
    classes = [folder.name for folder in _subfolders(train)]
    samples = _read_split(train, classes)
    return DataSet("other", classes, samples, {name: _read_split(path, classes) for name, path in splits.items()})
