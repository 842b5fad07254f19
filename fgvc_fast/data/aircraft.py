"""FGVC-Aircraft, by variant."""

from pathlib import Path

from PIL import Image

from fgvc_fast.data.annotations import read_lines, read_list, require
from fgvc_fast.data.dataset import DataSet, Sample
from fgvc_fast.validation import InputError

BANNER_HEIGHT = 20
LISTS = {"train": "images_variant_trainval.txt", "test": "images_variant_test.txt"}


class AircraftSample(Sample):
    """A photograph without the copyright banner along its bottom, which the data set's protocol removes."""

    __slots__ = ()

    def picture(self) -> Image.Image:
        image = super().picture()
        if image.height <= BANNER_HEIGHT:
            raise InputError(f"cannot read image {self.source}: it is no higher than its {BANNER_HEIGHT}-pixel banner")
        return image.crop((0, 0, image.width, image.height - BANNER_HEIGHT))

    def fingerprint(self) -> str | None:
        whole = super().fingerprint()
        return whole and f"{whole} banner {BANNER_HEIGHT}"


def read_aircraft(root: Path) -> DataSet:
    """Train on trainval and score on test, as published results do. `root` is the archive's `data` folder."""
    require(root, "FGVC-Aircraft", "images", "variants.txt", *LISTS.values())
    classes = [name for _, name in read_lines(root / "variants.txt")]
    label_of = {name: label for label, name in enumerate(classes)}
    splits: dict[str, list[Sample]] = {split: [] for split in LISTS}
    for split, name in LISTS.items():
        for image, variant in read_list(root / name).items():
            if variant not in label_of:
                raise InputError(f"{root / name}: image {image:07d} has the variant {variant!r}, not in variants.txt")
            splits[split].append(AircraftSample(root / "images" / f"{image:07d}.jpg", label_of[variant]))
    return DataSet.of("aircraft", classes, splits)
