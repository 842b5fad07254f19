"""The 20-species subset of CUB-200-2011 that the accuracy and region benchmarks use."""

import shutil
from pathlib import Path

from fgvc_fast.data.annotations import read_list
from fgvc_fast.data.cub import read_cub
from fgvc_fast.data.official import find_official

# Official class numbers: albatrosses, auklets, blackbirds, cormorants, cowbirds, crows and flycatchers.
SPECIES = (1, 2, 3, 5, 6, 7, 8, 9, 11, 23, 24, 25, 26, 27, 29, 30, 37, 39, 40, 43)


def cub_root(cub: Path) -> Path:
    """The folder that holds CUB's lists."""
    found = find_official(cub) if cub.is_dir() else None
    if found is None or found.reader is not read_cub:
        raise SystemExit(f"{cub} is not a copy of CUB-200-2011")
    return found.folder


def build_subset(cub: Path, out: Path) -> Path:
    """Copy the species' images and lists into `out`, keeping CUB's layout, ids and split."""
    root = cub_root(cub)
    if out.exists():
        return out
    partial = out.with_suffix(".partial")  # an interrupted copy is never taken for the subset
    classes = {key: name for key, name in read_list(root / "classes.txt").items() if int(name[:3]) in SPECIES}
    images = {key for key, label in read_list(root / "image_class_labels.txt").items() if int(label) in classes}

    (partial / "parts").mkdir(parents=True, exist_ok=True)
    (partial / "classes.txt").write_text("".join(f"{key} {name}\n" for key, name in classes.items()))
    for name in ("images", "image_class_labels", "train_test_split", "bounding_boxes", "parts/part_locs"):
        lines = (root / f"{name}.txt").read_text().splitlines()
        (partial / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines if int(line.split()[0]) in images))
    for file in read_list(partial / "images.txt").values():
        (partial / "images" / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(root / "images" / file, partial / "images" / file)
    return partial.rename(out)
