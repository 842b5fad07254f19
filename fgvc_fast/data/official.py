"""Recognises the published data sets by their files."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fgvc_fast.data.aircraft import read_aircraft
from fgvc_fast.data.cars import read_cars
from fgvc_fast.data.cub import read_cub
from fgvc_fast.data.dataset import DataSet
from fgvc_fast.data.dogs import read_dogs
from fgvc_fast.data.flowers import read_flowers
from fgvc_fast.data.folders import has_training_classes, subfolders
from fgvc_fast.validation import InputError

Reader = Callable[[Path], DataSet]

# Any one of these settles it, so that the reader can say what an incomplete copy lacks.
SIGNS: dict[Reader, tuple[str, ...]] = {
    read_cub: ("image_class_labels.txt", "train_test_split.txt"),
    read_cars: ("cars_annos.mat", "car_ims", "cars_train", "cars_test_annos_withlabels.mat", "devkit/cars_meta.mat"),
    read_dogs: ("train_list.mat", "test_list.mat", "lists/train_list.mat"),
    read_aircraft: ("images_variant_trainval.txt", "images_variant_test.txt"),
    read_flowers: ("imagelabels.mat", "setid.mat"),
}
EXPECTED = (
    "CUB-200-2011 has images.txt and images/; Stanford Cars has cars_annos.mat and car_ims/, or devkit/, cars_train/, "
    "cars_test/ and cars_test_annos_withlabels.mat; Stanford Dogs has train_list.mat, test_list.mat and Images/; "
    "FGVC-Aircraft has data/variants.txt and data/images/; Flowers-102 has imagelabels.mat, setid.mat and jpg/"
)


class Official(NamedTuple):
    """A published data set's folder and its reader."""

    folder: Path
    reader: Reader


def _recognise(folder: Path) -> Official | None:
    for reader, signs in SIGNS.items():
        if any(os.path.exists(f"{folder}/{sign}") for sign in signs):
            return Official(folder, reader)
    return None


def find_official(root: Path) -> Official | None:
    """The data set in `root` or in a folder of it. A copy that was sorted into split and class folders is not one."""
    for found in map(_recognise, (root, root / "CUB_200_2011")):  # whatever lies beside it
        if found and found.reader is read_cub:
            return found
    if has_training_classes(root):
        return None
    if found := _recognise(root):
        return found
    # FGVC-Aircraft's archive keeps everything one level deeper.
    inside = [_recognise(folder) or _recognise(folder / "data") for folder in subfolders(root)]
    candidates = [official for official in inside if official]
    if len(candidates) > 1:
        raise InputError(f"{root} holds several data sets; choose {' or '.join(str(c.folder) for c in candidates)}")
    return candidates[0] if candidates else None
