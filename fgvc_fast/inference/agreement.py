"""The check that an exported model computes what the original does."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_fast.models import Model

BATCH_SIZES = (1, 3)  # neither is the size that export traces
TOLERANCE = 1e-4  # of an image's largest logit, or of 1 if that is more
NUDGE = 2e-4  # of a normalised pixel: far above rounding, far below one grey level
ATTEMPTS = 5


class ExportError(RuntimeError):
    """A model could not be exported faithfully. The message is one line and says why."""


def _pictures(model: Model[Any], count: int, generator: torch.Generator) -> Tensor:
    """Random inputs with detail at several scales, which pooling does not average away as it does white noise."""
    size = model.preprocessing.image_size
    layers = [torch.rand(count, 3, side, side, generator=generator) for side in (2, 8, 32, size)]
    pixels = torch.stack([F.interpolate(layer, size, mode="bilinear") for layer in layers]).mean(0)
    return model.preprocessing.normalizer()(255 * pixels).contiguous()


def _jumps(model: Model[Any], images: Tensor, logits: Tensor, generator: torch.Generator) -> Tensor:
    """[B]: how far each image's logits jump, as they do when a nearly tied choice of region flips.

    Opposite nudges cancel where the model is smooth. At a near-tie, one of the two lands on the other side.
    """
    nudge = NUDGE * torch.randn(images.shape, generator=generator)
    return (model(images + nudge) + model(images - nudge) - 2 * logits).abs().amax(1)


def _check_batch(model: Model[Any], exported: Callable[[Tensor], Tensor], count: int) -> float:
    generator = torch.Generator().manual_seed(count)
    for _ in range(ATTEMPTS):
        images = _pictures(model, count, generator)
        expected, actual = model(images), exported(images)
        if not expected.isfinite().all():
            raise ExportError("the model's output is not finite")
        if actual.shape != expected.shape:
            raise ExportError(f"the exported logits have shape {list(actual.shape)}, not {list(expected.shape)}")
        errors = (actual - expected).abs().amax(1)
        relative = errors / expected.abs().amax(1).clamp(min=1)
        agrees = relative <= TOLERANCE
        if agrees.all():
            return relative.max().item()
        if not (agrees | (2 * _jumps(model, images, expected, generator) >= errors)).all():
            break
    raise ExportError(
        f"the exported model's logits differ from the original's by {relative.max():.1e} of the largest "
        f"at batch size {count}; the limit is {TOLERANCE:.0e}"
    )


@torch.no_grad()
def check_agreement(model: Model[Any], exported: Callable[[Tensor], Tensor]) -> float:
    """Require a whole batch of each size to agree within `TOLERANCE`, and return the largest relative difference.

    A batch is replaced by another only if the original itself jumps that far on every image that disagrees.
    """
    return max(_check_batch(model, exported, count) for count in BATCH_SIZES)
