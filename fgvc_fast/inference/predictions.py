"""The likeliest classes of each image."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fgvc_fast.inference.batches import Images, Outcome, apply_to_images
from fgvc_fast.models import Model
from fgvc_fast.validation import InputError, check_range


class Candidate(NamedTuple):
    """A class's name and its softmax probability."""

    label: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    """The answer for one image.

    Attributes:
        path: The file, or None for a PIL image.
        label: The name of the likeliest class.
        probability: Its probability, from 0 to 1.
        top_k: The likeliest classes, best first. Of equal ones, the first in `model.classes` wins.
        error: Why the image could not be read. Then `label` and `probability` are None and `top_k` is empty.
    """

    path: Path | None
    label: str | None
    probability: float | None
    top_k: list[Candidate]
    error: str | None = None


def _prediction(outcome: Outcome, classes: list[str], top_k: int) -> Prediction:
    path, logits = outcome
    if isinstance(logits, InputError):
        return Prediction(path, None, None, [], str(logits))
    best = logits.argsort(descending=True, stable=True)[:top_k]
    candidates = list(map(Candidate, (classes[index] for index in best.tolist()), logits.softmax(0)[best].tolist()))
    return Prediction(path, *candidates[0], candidates)


def iter_predictions(
    model: Model[Any], images: Images, *, top_k: int = 5, batch_size: int = 16, progress: bool = True
) -> Iterator[Prediction]:
    """`predict`, yielding each record as soon as its batch is done. It holds two batches at most."""
    check_range(1, top_k=top_k)
    outcomes = apply_to_images(model, model, images, batch_size, progress)
    return (_prediction(outcome, model.classes, top_k) for outcome in outcomes)


def predict(
    model: Model[Any], images: Images, *, top_k: int = 5, batch_size: int = 16, progress: bool = True
) -> list[Prediction]:
    """Classify images, and return one record for each, in their order.

    An image that cannot be read is logged as a warning and gets a record with an `error`.

    Args:
        model: It runs on its own device, in eval mode, and is left as it was.
        images: A file, a folder or a PIL image, or any iterable of them. A folder stands for all images under it.
        top_k: How many classes to list for each image, if the model has that many.
        batch_size: Images in a forward pass. It changes the results by rounding only.
        progress: Show a progress bar if standard error is a terminal.
    """
    return list(iter_predictions(model, images, top_k=top_k, batch_size=batch_size, progress=progress))
