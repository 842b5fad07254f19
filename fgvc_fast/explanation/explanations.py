"""A model's evidence, moved from its input back into the photograph."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import length_hint
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from fgvc_fast.devices import memory_advice
from fgvc_fast.explanation.drawing import Box, draw
from fgvc_fast.inference.batches import Images, finite, list_sources, read_source
from fgvc_fast.models import Model
from fgvc_fast.models.modes import evaluating
from fgvc_fast.validation import InputError, check_name

logger = logging.getLogger("fgvc_fast")


@dataclass(frozen=True)
class Explanation:
    """The evidence for one class in one image. Coordinates are x0 y0 x1 y1 in the pixels of `photograph`.

    Attributes:
        path: The file, or None for a PIL image.
        label: The class that is explained.
        probability: Its probability, from 0 to 1.
        photograph: The upright RGB picture.
        seen: The part of it that the model saw.
        maps: Heat maps by name. Each covers `seen` at the model's image size, and is stretched to run from 0 to 1.
        boxes: Boxes by name, clipped to `seen`.
        error: Why the image could not be read. Then the fields between `path` and this one are None or empty.
    """

    path: Path | None
    label: str | None = None
    probability: float | None = None
    photograph: Image.Image | None = None
    seen: Box | None = None
    maps: dict[str, Tensor] = field(default_factory=dict, repr=False)
    boxes: dict[str, list[Box]] = field(default_factory=dict)
    error: str | None = None

    def draw(self, size: tuple[int, int] | None = None) -> dict[str, Image.Image]:
        """A picture for each map and one named "boxes", of the photograph's size or else `size` (width, height)."""
        if self.photograph is None or self.seen is None:
            return {}
        canvas = self.photograph.resize(size or self.photograph.size)
        across, down = canvas.width / self.photograph.width, canvas.height / self.photograph.height

        def scaled(box: Box) -> Box:
            return box[0] * across, box[1] * down, box[2] * across, box[3] * down

        boxes = {name: list(map(scaled, group)) for name, group in self.boxes.items()}
        return dict(draw(canvas, scaled(self.seen), self.maps, boxes))


def _place(boxes: Tensor, side: int, seen: Box) -> list[Box]:
    """Boxes [M, 4] in an input of `side` pixels, in the photograph's. Those that show nothing of it are dropped."""
    corners = boxes.cpu().double().clamp(0, side).view(-1, 2, 2) / side
    start, end = torch.tensor(seen, dtype=torch.float64).view(2, 2)
    placed = start.lerp(end, corners[(corners[:, 1] > corners[:, 0]).all(1)])
    return [(x0, y0, x1, y1) for x0, y0, x1, y1 in placed.flatten(1).tolist()]


def _stretch(heat: Tensor) -> Tensor:
    low, high = heat.aminmax()
    flat = high - low <= 1e-5 * high.abs()  # what varies then is the rounding
    return torch.zeros_like(heat) if flat else (heat - low) / (high - low)


def _explain_one(model: Model[Any], source: Path | Image.Image, label: str | None) -> Explanation:
    path, photograph = read_source(source)
    if isinstance(photograph, InputError):
        with tqdm.external_write_mode():
            logger.warning(photograph)
        return Explanation(path, error=str(photograph))
    images = model.preprocessing(photograph)[None].to(next(model.parameters()))
    with evaluating(model), torch.no_grad(), memory_advice("use a device with more"):
        logits = finite(model(images)[0])
        target = int(logits.argmax()) if label is None else model.classes.index(label)
        evidence = model.evidence(images, torch.tensor([target], device=images.device))
    seen = model.preprocessing.window(photograph.size)
    maps = {name: _stretch(heat[0].detach().float().cpu()) for name, heat in evidence.maps.items()}
    boxes = {name: _place(group[0], images.shape[3], seen) for name, group in evidence.boxes.items()}
    return Explanation(path, model.classes[target], logits.softmax(0)[target].item(), photograph, seen, maps, boxes)


def iter_explanations(
    model: Model[Any], images: Images, *, label: str | None = None, progress: bool = True
) -> Iterator[Explanation]:
    """`explain`, yielding each record as soon as it is done, so that one photograph is held at a time."""
    if label is not None:
        check_name("class", label, model.classes)
    sources = list_sources(images)
    bar = tqdm(sources, total=length_hint(sources), unit="image", leave=False, disable=None if progress else True)
    return (_explain_one(model, source, label) for source in bar)


def explain(model: Model[Any], images: Images, *, label: str | None = None, progress: bool = True) -> list[Explanation]:
    """Find the evidence for each image's class, and return one record for each image, in their order.

    An image that cannot be read is logged as a warning and gets a record with an `error`.

    Args:
        model: It runs on its own device, in eval mode, and is left as it was.
        images: A file, a folder or a PIL image, or any iterable of them. A folder stands for all images under it.
        label: The class to explain. Without it, the one that the model predicts.
        progress: Show a progress bar if standard error is a terminal.
    """
    return list(iter_explanations(model, images, label=label, progress=progress))
