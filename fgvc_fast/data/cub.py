"""CUB-200-2011 in its official layout. The list files decide what is in it, never the folders."""

from collections.abc import Collection
from pathlib import Path

from fgvc_fast.data.annotations import read_list, require
from fgvc_fast.data.dataset import DataSet, Sample
from fgvc_fast.validation import InputError


def _read_column(path: Path, images: Collection[int], allowed: Collection[int]) -> dict[int, int]:
    """Read a list that gives every image, and nothing else, one of the allowed numbers."""
    column = read_list(path)
    if unmatched := column.keys() ^ set(images):
        raise InputError(f"image id {min(unmatched)} is in only one of {path} and images.txt")
    for image, value in column.items():
        if not value.isdecimal() or int(value) not in allowed:
            raise InputError(f"{path}: image id {image} has the unknown value {value!r}")
    return {image: int(value) for image, value in column.items()}


def read_cub(root: Path) -> DataSet:
    """Read the official split. Labels count from 0 in the order of the class ids."""
    require(root, "CUB-200-2011", "classes.txt", "images.txt", "image_class_labels.txt", "train_test_split.txt")
    classes = dict(sorted(read_list(root / "classes.txt").items()))
    label_of = {class_id: label for label, class_id in enumerate(classes)}
    files = read_list(root / "images.txt")
    class_ids = _read_column(root / "image_class_labels.txt", files, classes)
    is_training = _read_column(root / "train_test_split.txt", files, (0, 1))

    train: list[Sample] = []
    test: list[Sample] = []
    for image, file in sorted(files.items()):
        (train if is_training[image] else test).append(Sample(root / "images" / file, label_of[class_ids[image]]))
    return DataSet.of("cub", classes.values(), {"train": train, "test": test})
