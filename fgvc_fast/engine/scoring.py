"""A model's verdict on every image of a split."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from tqdm import tqdm

from fgvc_fast.data import ImageSet, Request
from fgvc_fast.engine.ranks import ALONE, Ranks
from fgvc_fast.engine.runtime import Runtime, nvtx_range
from fgvc_fast.models import Model

STANDARD = "standard"  # the name under which a model's own `forward` is scored

Procedure = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Score:
    """Accuracy in percent over `images` images."""

    top1: float
    top5: float
    images: int

    def __str__(self) -> str:
        return f"top-1 {self.top1:.1f}%, top-5 {self.top5:.1f}% of {self.images} images"


class Verdicts(NamedTuple):
    """For each image: the predicted class, its probability, and how many classes come before the true one."""

    predicted: Tensor
    probability: Tensor
    place: Tensor

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor) -> Self:
        """Ties go to the lowest class. The probability is NaN where a logit is not finite."""
        logits, labels = logits.float(), labels[:, None]
        own, classes = logits.gather(1, labels), torch.arange(logits.shape[1], device=logits.device)
        before = (logits > own) | ((logits == own) & (classes < labels))
        probability = logits.softmax(1).amax(1).where(logits.isfinite().all(1), torch.nan)
        return cls(logits.argmax(1), probability, before.sum(1))

    def score(self) -> Score:
        """Top-1 and top-5 accuracy."""
        images = len(self.place)
        return Score(100 * int((self.place < 1).sum()) / images, 100 * int((self.place < 5).sum()) / images, images)


def procedures_of(model: Model[Any]) -> dict[str, Procedure]:
    """Every way from images to logits that the model has, by name."""
    return {STANDARD: model, **model.other_inference()}


@torch.no_grad()
def judge(
    procedures: Mapping[str, Procedure], images: ImageSet, batch_size: int, runtime: Runtime, ranks: Ranks = ALONE
) -> dict[str, Verdicts]:
    """Each procedure's verdicts, in the order of the images. The model must be in eval mode.

    The ranks divide whole batches among them, so no image is repeated and their number does not change a logit.
    """
    starts = range(0, len(images), batch_size)
    mine = starts[len(starts) * ranks.index // ranks.count : len(starts) * (ranks.index + 1) // ranks.count]
    found: dict[str, list[Verdicts]] = {name: [] for name in procedures}
    with closing(images.batches(Request(range(len(images))[start : start + batch_size]) for start in mine)) as batches:
        for batch, labels in tqdm(batches, "evaluating", len(mine), leave=False, disable=None if ranks.leads else True):
            for name, procedure in procedures.items():
                with nvtx_range("evaluate"), runtime.autocast():
                    logits = procedure(batch)
                found[name].append(Verdicts.of(logits, labels))

    verdicts = {}
    for name, parts in found.items():
        share = [[torch.cat(column).cpu() for column in zip(*parts, strict=True)]] if parts else []
        verdicts[name] = Verdicts(*map(torch.cat, zip(*itertools.chain(*ranks.collect(share)), strict=True)))
        if verdicts[name].probability.isnan().any():
            raise FloatingPointError(f"the model's logits are not finite; {runtime.divergence_advice}")
    return verdicts
