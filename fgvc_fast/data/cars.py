"""Stanford Cars, in both forms that were published. They hold the same images and split under different names."""

from pathlib import Path

from fgvc_fast.data.annotations import from_one, read_mat, require
from fgvc_fast.data.dataset import DataSet, Sample

TITLE = "Stanford Cars"
ADVICE = "; its official download is gone, so these must come from a mirror"
TEST_LABELS = "cars_test_annos_withlabels.mat"


def _images(root: Path, name: str) -> Path:
    """The folder `name`, or its namesake inside it, which unpacking an archive into a new folder makes."""
    return root / name / name if (root / name / name).is_dir() else root / name


def _read_whole(root: Path) -> DataSet:
    require(root, TITLE, "car_ims", "cars_annos.mat", advice=ADVICE)
    path, images = root / "cars_annos.mat", _images(root, "car_ims")
    fields = [f"annotations.{field}" for field in ("relative_im_path", "class", "test")]
    classes, files, numbers, is_test = read_mat(path, "class_names", *fields)
    splits: dict[str, list[Sample]] = {"train": [], "test": []}
    for file, label, tested in zip(files, from_one(numbers, len(classes), path), is_test, strict=True):
        splits["test" if tested else "train"].append(Sample(images / Path(file).name, label))
    return DataSet.of("cars", classes, splits)


def _read_halves(root: Path) -> DataSet:
    test_labels = f"devkit/{TEST_LABELS}" if (root / "devkit" / TEST_LABELS).is_file() else TEST_LABELS
    lists = {"train": "devkit/cars_train_annos.mat", "test": test_labels}
    require(root, TITLE, "cars_train", "cars_test", "devkit/cars_meta.mat", *lists.values(), advice=ADVICE)
    (classes,) = read_mat(root / "devkit/cars_meta.mat", "class_names")
    splits = {}
    for split, name in lists.items():
        files, numbers = read_mat(root / name, "annotations.fname", "annotations.class")
        images, labels = _images(root, f"cars_{split}"), from_one(numbers, len(classes), root / name)
        splits[split] = [Sample(images / file, label) for file, label in zip(files, labels, strict=True)]
    return DataSet.of("cars", classes, splits)


def read_cars(root: Path) -> DataSet:
    """Read the form whose images are there, or else the one whose annotations are, to say what it lacks."""
    whole = [(root / name).exists() for name in ("car_ims", "cars_annos.mat")]
    halves = [(root / name).exists() for name in ("cars_train", "devkit")]
    return _read_whole(root) if whole >= halves else _read_halves(root)
