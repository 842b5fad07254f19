"""CUB-200-2011 in its official layout. The list files decide what is in it, never the folders."""

from collections.abc import Collection
from pathlib import Path

from fgvc_fast.data.dataset import DataSet, Sample
from fgvc_fast.validation import InputError

LIST_FILES = ("classes.txt", "images.txt", "image_class_labels.txt", "train_test_split.txt")


def find_cub(root: Path) -> Path | None:
    """The folder that holds CUB's lists: `root`, or the one that the official archive unpacks in it."""
    for folder in (root, root / "CUB_200_2011"):
        if (folder / "image_class_labels.txt").is_file() or (folder / "train_test_split.txt").is_file():
            return folder
    return None


def read_list(path: Path) -> dict[int, str]:
    """Read lines of the form `id value`."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    values: dict[int, str] = {}
    for number, line in enumerate(lines, 1):
        match line.strip().split(maxsplit=1):
            case []:
                continue
            case [key, value] if key.isdecimal() and int(key) not in values:
                values[int(key)] = value
            case _:
                raise InputError(f"{path}, line {number}: expected a new id and its value, got {line[:80]!r}")
    if not values:
        raise InputError(f"{path} is empty")
    return values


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
    if missing := [name for name in LIST_FILES if not (root / name).is_file()]:
        raise InputError(f"{root} looks like CUB-200-2011 but lacks {', '.join(missing)}")
    classes = dict(sorted(read_list(root / "classes.txt").items()))
    label_of = {class_id: label for label, class_id in enumerate(classes)}
    files = read_list(root / "images.txt")
    class_ids = _read_column(root / "image_class_labels.txt", files, classes)
    is_training = _read_column(root / "train_test_split.txt", files, (0, 1))

    train: list[Sample] = []
    test: list[Sample] = []
    for image, file in sorted(files.items()):
        (train if is_training[image] else test).append(Sample(root / "images" / file, label_of[class_ids[image]]))
    return DataSet("cub", list(classes.values()), train, {"test": test} if test else {})
