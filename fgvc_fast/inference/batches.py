"""Runs a model over files, folders and pictures, a batch at a time."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import islice
from operator import length_hint
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from fgvc_fast.data import Preprocessing, find_images, read_image, upright_rgb
from fgvc_fast.data.read_ahead import read_ahead
from fgvc_fast.devices import memory_advice
from fgvc_fast.models import Model
from fgvc_fast.models.modes import evaluating
from fgvc_fast.validation import InputError, check_range

logger = logging.getLogger("fgvc_fast")

Source = str | os.PathLike[str] | Image.Image
Images = Source | Iterable[Source]


class Outcome(NamedTuple):
    """One image's tensor, or why the image could not be read. A picture from memory has no path."""

    path: Path | None
    value: Tensor | InputError


def _expand(sources: Iterable[Source]) -> Iterator[Path | Image.Image]:
    for source in sources:
        if isinstance(source, Image.Image):
            yield source
        elif not isinstance(source, str | os.PathLike):
            raise InputError(f"an image must be a file, a folder or a PIL image, got {type(source).__name__}")
        elif not (path := Path(source).expanduser()).is_dir():
            yield path
        elif files := find_images(path):
            yield from files
        else:
            raise InputError(f"found no images in {path}")


def list_sources(images: Images) -> Iterable[Path | Image.Image]:
    """The files and pictures that `images` stands for: a list, unless `images` is itself a stream."""
    given = [images] if isinstance(images, str) or not isinstance(images, Iterable) else images
    return list(_expand(given)) if isinstance(given, Sized) else _expand(given)


def read_source(source: Path | Image.Image) -> tuple[Path | None, Image.Image | InputError]:
    """The file, if it is one, and its upright RGB picture or else why that cannot be read."""
    path = source if isinstance(source, Path) else None
    try:
        return path, read_image(source) if isinstance(source, Path) else upright_rgb(source)
    except InputError as error:
        return path, error


def finite(outputs: Tensor) -> Tensor:
    """A model's outputs as float32 on the CPU, unless it is broken."""
    outputs = outputs.float().cpu()
    if not outputs.isfinite().all():
        raise FloatingPointError("the model's output is not finite")
    return outputs


def _crops(sources: Iterable[Path | Image.Image], preprocessing: Preprocessing, ahead: int) -> Iterator[Outcome]:
    """uint8 crops in order, with threads working on the next files."""
    crop = preprocessing.transform()

    def read(source: Path | Image.Image) -> Outcome:
        path, picture = read_source(source)
        return Outcome(path, picture if isinstance(picture, InputError) else crop(preprocessing.resize(picture)))

    # A picture is read at once, since its owner may reuse the object, as Pillow does for an animation's frames.
    jobs = (source if isinstance(source, Path) else read(source) for source in sources)
    return read_ahead(lambda job: read(job) if isinstance(job, Path) else job, jobs, torch.get_num_threads(), ahead)


def _compute(model: Model[Any], function: Callable[[Tensor], Tensor], crops: list[Tensor]) -> Tensor:
    weight = next(model.parameters())
    normalize = model.preprocessing.normalizer().to(weight.device)
    with evaluating(model), torch.no_grad(), memory_advice("lower batch_size"):
        return finite(function(normalize(torch.stack(crops).to(weight.device)).to(weight.dtype)))


def apply_to_images(
    model: Model[Any], function: Callable[[Tensor], Tensor], images: Images, batch_size: int, progress: bool
) -> Iterator[Outcome]:
    """Each image's row of `function`, a method of `model`, as float32 on the CPU. Unreadable images are logged.

    The model is in eval mode only while a batch runs, so the caller may use it between outcomes.
    """
    check_range(1, batch_size=batch_size)
    sources = list_sources(images)
    crops = _crops(sources, model.preprocessing, batch_size)

    def outcomes() -> Iterator[Outcome]:
        with tqdm(total=length_hint(sources), unit="image", leave=False, disable=None if progress else True) as bar:
            while batch := list(islice(crops, batch_size)):
                readable = [value for _, value in batch if isinstance(value, Tensor)]
                rows = iter(_compute(model, function, readable) if readable else ())
                bar.update(len(batch))
                bar.clear()  # the caller may print
                for path, value in batch:
                    if isinstance(value, InputError):
                        logger.warning(value)
                    yield Outcome(path, value if isinstance(value, InputError) else next(rows))
                bar.refresh()

    return outcomes()
