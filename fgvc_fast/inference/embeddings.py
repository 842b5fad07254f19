"""Each image's pre-classifier features, for retrieval."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fgvc_fast.inference.batches import Images, apply_to_images
from fgvc_fast.models import Model


@dataclass(frozen=True)
class Embeddings:
    """The features of the images that could be read, in their order.

    Attributes:
        features: float32 [images, width] on the CPU, as the classifier receives them.
        paths: Each row's file, or None for a PIL image.
        errors: Why each other image could not be read, by its position among all the images.
    """

    features: Tensor
    paths: list[Path | None]
    errors: dict[int, str]


def embed(model: Model[Any], images: Images, *, batch_size: int = 16, progress: bool = True) -> Embeddings:
    """Compute `model.features` of images. The arguments are those of `predict`."""
    rows, paths, errors = [], [], {}
    for position, (path, value) in enumerate(apply_to_images(model, model.features, images, batch_size, progress)):
        if isinstance(value, Tensor):
            rows.append(value)
            paths.append(path)
        else:
            errors[position] = str(value)
    return Embeddings(torch.stack(rows) if rows else torch.empty(0, 0), paths, errors)
