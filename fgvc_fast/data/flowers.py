"""Oxford Flowers-102."""

from pathlib import Path

from torchvision.datasets import Flowers102

from fgvc_fast.data.annotations import from_one, read_mat, require
from fgvc_fast.data.dataset import DataSet, Sample

ID_LISTS = {"train": "trnid", "validation": "valid", "test": "tstid"}


def read_flowers(root: Path) -> DataSet:
    """Read the three official splits. The files name no class, so the names are torchvision's."""
    require(root, "Flowers-102", "jpg", "imagelabels.mat", "setid.mat")
    (numbers,) = read_mat(root / "imagelabels.mat", "labels")
    labels = from_one(numbers, len(Flowers102.classes), root / "imagelabels.mat")
    samples = [Sample(root / "jpg" / f"image_{image:05d}.jpg", label) for image, label in enumerate(labels, 1)]
    splits = {
        split: [samples[index] for index in from_one(ids, len(samples), root / "setid.mat")]
        for split, ids in zip(ID_LISTS, read_mat(root / "setid.mat", *ID_LISTS.values()), strict=True)
    }
    return DataSet.of("flowers", Flowers102.classes, splits)
