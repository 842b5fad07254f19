"""A folder per class, with or without split folders above them."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from fgvc_fast.data.dataset import DataSet, Sample, split_of
from fgvc_fast.validation import InputError

# Pillow cannot read HEIC or JPEG XL unaided. Listing them makes such a file an error instead of a silent omission.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".jxl"),
)
SYSTEM_FOLDERS = frozenset(
    {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if entry.name[0] != "." and entry.name not in SYSTEM_FOLDERS]
    return sorted(visible, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    """The folders directly in `folder`, by name, without hidden and system ones."""
    return [folder / entry.name for entry in _entries(folder) if entry.is_dir()]


def files_in(folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[Path]:
    """The images, or other files, directly in `folder`."""
    return [folder / e.name for e in _entries(folder) if e.name.lower().endswith(suffixes) and not e.is_dir()]


def walk_images(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The images under `folder`, lazily. `above` holds the folders that the walk came through."""
    for entry in _entries(folder):
        if not entry.is_dir():
            if entry.name.lower().endswith(IMAGE_SUFFIXES):
                yield folder / entry.name
            continue
        inner, outer = folder / entry.name, (*above, folder.resolve())
        # A link to a folder that the walk is inside would give its images again, and those of other classes.
        if not (entry.is_symlink() and any(path.is_relative_to(inner.resolve()) for path in outer)):
            yield from walk_images(inner, outer)


def find_images(folder: str | Path) -> list[Path]:
    """The image files at any depth under `folder`, in the order of their names, without hidden and system files."""
    return list(walk_images(Path(folder)))


def has_training_classes(root: Path) -> bool:
    """Whether `root` has a training folder with class folders in it."""
    return any(len(subfolders(folder)) > 1 for folder in subfolders(root) if split_of(folder.name) == "train")


def _split_folders(root: Path) -> dict[str, Path]:
    """The split folders under `root`, or none if its folders are classes. A layout that could be either is refused."""
    folders = [folder for folder in subfolders(root) if any(walk_images(folder))]
    names = [split_of(folder.name) for folder in folders]
    # A class can be named like a split, as "freight_train" is. Images directly in another folder settle it.
    if any(files_in(folder) for folder, name in zip(folders, names, strict=True) if not name):
        return {}
    if "train" not in names and not (all(names) and any(map(subfolders, folders))):
        inner = Counter(inner.name for folder in folders for inner in subfolders(folder))
        if shared := [name for name, count in inner.items() if count > 1]:
            raise InputError(
                f"the folders in {root} could be splits or classes, as several hold a folder {shared[0]!r}; "
                "name splits train, val and test, or put images directly in their class's folder"
            )
        return {}
    splits: dict[str, Path] = {}
    for folder, split in zip(folders, names, strict=True):
        if split is None or split in splits:
            raise InputError(f"cannot tell which split {folder} is; keep one folder each for train, val and test")
        splits[split] = folder
    return splits


def read_folders(root: Path) -> DataSet:
    """Read `root/CLASS/` or `root/SPLIT/CLASS/`. The training folders, sorted by name, number every split's classes."""
    folders = _split_folders(root) or {"train": root}
    label_of: dict[str, int] = {}
    splits: dict[str, list[Sample]] = {}
    notes = []
    for split in sorted(folders, key=lambda split: split != "train"):
        splits[split] = []
        for class_folder in subfolders(folders[split]):
            label = label_of.setdefault(class_folder.name, len(label_of))
            splits[split] += [Sample(path, label) for path in walk_images(class_folder)]
        if loose := files_in(folders[split]):
            notes.append(f"{len(loose)} images directly in {folders[split]} have no class and are left out")
    if not (splits["train"] if "train" in splits else any(splits.values())):
        folder = folders.get("train", root)
        raise InputError(f"found no images in class folders under {folder}; expected {folder / 'CLASS' / 'IMAGE'}")
    return DataSet.of("other", label_of, splits, notes)
