"""A folder per class, with or without split folders above them."""

import re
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
SPLIT_NAMES = {"train": "train(ing)?", "validation": "val(id(ation)?)?", "test": "test(ing)?"}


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


def _split_folders(root: Path) -> dict[str, Path]:
    """Find folders named like `train`, `Val` or `cars_test`. Empty if the folders under `root` are classes."""
    folders = _subfolders(root)
    found = {
        split: matches
        for split, name in SPLIT_NAMES.items()
        if (matches := [path for path in folders if re.fullmatch(rf"(.*[_ -])?{name}([_ -].*|\d+)?", path.name, re.I)])
    }
    # "train" is also a vehicle: alone among other folders, it is a split only if it holds folders itself.
    if "train" not in found or (len(found) == 1 and not any(_subfolders(path) for path in found["train"])):
        return {}
    for split, matches in found.items():
        if len(matches) > 1:
            raise InputError(f"both {matches[0]} and {matches[1]} could be the {split} split; rename one")
    return {split: matches[0] for split, matches in found.items()}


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
