"""`torch.utils.data.Dataset`s of (image, label), as users pass them from Python."""

import operator
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset
from torchvision.datasets import FGVCAircraft, ImageFolder
from torchvision.datasets.folder import default_loader
from torchvision.transforms.v2.functional import to_dtype, to_pil_image

from fgvc_fast.data.aircraft import AircraftSample
from fgvc_fast.data.dataset import DataSet, Sample, split_of
from fgvc_fast.data.decode import read_image, upright_rgb
from fgvc_fast.validation import InputError

Label = int | str
SPOT_CHECKS = 8

# Pictures are read from several threads, which a data set that shares one open file would not survive.
_reading = threading.Lock()


def _as_label(value: Any, where: str) -> Label:
    try:
        return str(value) if isinstance(value, str) else operator.index(value)
    except TypeError:
        raise InputError(f"the label of {where} must be one integer or a name, got {value!r:.60}") from None


def _as_picture(image: Any, where: str) -> Image.Image:
    if isinstance(image, str | Path):
        return read_image(image)
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        image = torch.from_numpy(np.atleast_3d(image).copy()).permute(2, 0, 1)
    if isinstance(image, torch.Tensor) and (image.ndim == 2 or (image.ndim == 3 and len(image) <= 4)):
        if image.is_floating_point() and not (image.min() > -0.01 and image.max() < 1.01):
            raise InputError(f"the pixels of {where} are not in [0, 1]; give images as they are, not normalised")
        if image.is_floating_point():
            image = to_dtype(image.detach().float().clamp(0, 1), torch.uint8, scale=True)
        if image.dtype == torch.uint8:
            image = to_pil_image(image)
    if not isinstance(image, Image.Image):
        found = f"{image.dtype} {list(image.shape)}" if hasattr(image, "shape") else type(image).__name__
        raise InputError(
            f"the image of {where} must be a PIL image, a path, a tensor [C, H, W] or an array [H, W, C] "
            f"of uint8 or float, got {found}"
        )
    return upright_rgb(image, where)


def _fetch(dataset: Any, index: int) -> tuple[Any, Label]:
    where = f"item {index} of {type(dataset).__name__}"
    try:
        with _reading:
            item = dataset[index]
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {where}: {error}") from error
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise InputError(f"{where} must be a pair (image, label), got {item!r:.60}")
    return item[0], _as_label(item[1], where)


@dataclass(frozen=True, eq=False, slots=True)
class Item:
    """Draws one image of a data set, and confirms the label that was taken for it."""

    dataset: Dataset[Any]
    index: int
    label: Label

    def __str__(self) -> str:
        return f"item {self.index} of {type(self.dataset).__name__}"

    def __call__(self) -> Image.Image:
        image, label = _fetch(self.dataset, self.index)
        if label != self.label:
            raise InputError(f"{self} has the label {label!r}, but was listed with {self.label!r}")
        return _as_picture(image, str(self))


def _labels(dataset: Any) -> list[Label]:
    """Every label: from the data set's own list if a few items agree with that, or else from every item."""
    lists: list[Any] = [getattr(dataset, name, None) for name in ("targets", "labels", "_labels")]
    lists += [dataset.tensors[-1]] if isinstance(dataset, TensorDataset) else []
    for pairs in (getattr(dataset, name, None) for name in ("samples", "_samples")):
        if isinstance(pairs, list) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
            lists.append([label for _, label in pairs])
    spots = np.unique(np.linspace(0, len(dataset) - 1, min(SPOT_CHECKS, len(dataset)), dtype=int)).tolist()
    seen = {index: _fetch(dataset, index)[1] for index in spots}
    for found in lists:
        labels = found.tolist() if hasattr(found, "tolist") else found
        usable = isinstance(labels, list | tuple) and len(labels) == len(dataset)
        if usable and all(np.array_equal(labels[index], label) for index, label in seen.items()):
            return [_as_label(label, type(dataset).__name__) for label in labels]
    return [_fetch(dataset, index)[1] for index in range(len(dataset))]


class _Reader:
    """Lists data sets, each once, however many subsets refer to it."""

    def __init__(self) -> None:
        self.listed: dict[int, list[tuple[Path | Item, str]]] = {}
        self.names: Sequence[str] = ()
        self.rank: dict[str, tuple[bool, Label]] = {}
        self.notes: dict[str, None] = {}

    def items(self, dataset: Any) -> list[tuple[Path | Item, str]]:
        """Each image's source and the name of its class."""
        if type(dataset) is Subset:
            whole = self.items(dataset.dataset)
            return [whole[index] for index in dataset.indices]
        if type(dataset) is ConcatDataset:
            return [item for part in dataset.datasets for item in self.items(part)]
        if id(dataset) not in self.listed:
            self.listed[id(dataset)] = self._list(dataset)
        return self.listed[id(dataset)]

    def _list(self, dataset: Any) -> list[tuple[Path | Item, str]]:
        kind = type(dataset).__name__
        if isinstance(dataset, IterableDataset | str | Path) or not hasattr(dataset, "__len__"):
            raise InputError(f"a split must be a Dataset with a length and items by index, got {kind}")
        transform, relabel = getattr(dataset, "transform", None), getattr(dataset, "target_transform", None)
        if transform is not None:
            self.notes[f"{kind} has a transform; its images may be read only once, so augment with `augment`"] = None
        names = getattr(dataset, "classes", None)
        if relabel is None and isinstance(names, list | tuple) and len(set(map(str, names))) == len(names):
            self.names = [str(name) for name in names]
        if type(dataset) is ImageFolder and dataset.loader is default_loader and transform is relabel is None:
            names_by_label = self._name([label for _, label in dataset.samples])
            return [(Path(path), names_by_label[label]) for path, label in dataset.samples]
        labels = _labels(dataset)
        names_by_label = self._name(labels)
        return [(Item(dataset, index, label), names_by_label[label]) for index, label in enumerate(labels)]

    def _name(self, labels: list[Label]) -> dict[Label, str]:
        """Name the labels from the latest `classes`, if they are all indices into it, and rank the names."""
        by_index: dict[Label, str] = dict(enumerate(self.names))
        names = by_index if by_index.keys() >= set(labels) else {label: str(label) for label in labels}
        for label, name in names.items():
            self.rank.setdefault(name, (isinstance(label, str), label))
        return names


def _sample(source: Path | Item, label: int) -> Sample:
    dataset: Any = getattr(source, "dataset", None)
    has_banner = type(dataset) is FGVCAircraft and dataset.transform is None  # torchvision leaves it on
    return AircraftSample(source, label) if has_banner else Sample(source, label)


def read_torch_datasets(source: Dataset[Any] | Mapping[str, Dataset[Any]]) -> DataSet:
    """Read one data set, or one for each split. Splits are matched by class name where they have `classes`."""
    given: dict[str, Dataset[Any]] = {}
    for key, dataset in source.items() if isinstance(source, Mapping) else [("train", source)]:
        split = split_of(str(key))
        if split is None or split in given:
            raise InputError(f"cannot tell which split {key!r} is; give one each of train, validation and test")
        given[split] = dataset
    reader = _Reader()
    items = {split: reader.items(given[split]) for split in sorted(given, key=lambda split: split != "train")}
    sizes = {split: len(pairs) for split, pairs in items.items()}
    if not sizes or 0 in sizes.values():
        raise InputError(f"every split needs images, got {sizes}")
    classes = sorted({name for pairs in items.values() for _, name in pairs}, key=reader.rank.__getitem__)
    label_of = {name: label for label, name in enumerate(classes)}
    splits = {split: [_sample(source, label_of[name]) for source, name in pairs] for split, pairs in items.items()}
    return DataSet.of("other", classes, splits, reader.notes)
