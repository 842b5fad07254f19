"""Stanford Dogs: `images.tar` and `lists.tar`, unpacked in one folder."""

from pathlib import Path

from fgvc_fast.data.annotations import read_mat, require
from fgvc_fast.data.dataset import DataSet, Sample


def read_dogs(root: Path) -> DataSet:
    """Read the official split. Classes are numbered as in the lists, and named as their folders are."""
    prefix = "lists/" if (root / "lists" / "train_list.mat").is_file() else ""
    lists = {split: f"{prefix}{split}_list.mat" for split in ("train", "test")}
    require(root, "Stanford Dogs", "Images", *lists.values())
    rows = [
        (split, file, number)
        for split, name in lists.items()
        for file, number in zip(*read_mat(root / name, "file_list", "labels"), strict=True)
    ]
    names = dict(sorted((number, file.split("/")[0]) for _, file, number in rows))
    label_of = {number: label for label, number in enumerate(names)}
    splits: dict[str, list[Sample]] = {split: [] for split in lists}
    for split, file, number in rows:
        splits[split].append(Sample(root / "Images" / file, label_of[number]))
    return DataSet.of("dogs", names.values(), splits)
