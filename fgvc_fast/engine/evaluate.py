"""Accuracy on held-out images."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler
from tqdm import tqdm

from fgvc_fast.data import ImageSet, Request
from fgvc_fast.engine.runtime import Runtime, nvtx_range
from fgvc_fast.models import Model

STANDARD = "standard"  # the name under which a model's own `forward` is scored


@dataclass(frozen=True)
class Score:
    """Accuracy in percent over `images` images."""

    top1: float
    top5: float
    images: int


@torch.no_grad()
def evaluate(model: Model[Any], images: ImageSet, batch_size: int, runtime: Runtime) -> dict[str, Score]:
    """Score every image once, by the model's `forward` and by each of its other inference procedures."""
    model.eval()
    procedures: dict[str, Callable[[Tensor], Tensor]] = {STANDARD: model, **model.other_inference()}
    hits: dict[str, list[Tensor]] = {name: [] for name in procedures}
    finite = []
    order = BatchSampler(range(len(images)), batch_size, drop_last=False)
    for batch, labels in tqdm(images.batches(map(Request, order)), "evaluating", len(order), leave=False, disable=None):
        for name, procedure in procedures.items():
            with nvtx_range("evaluate"), runtime.autocast():
                logits = procedure(batch)
            best = logits.argsort(dim=1, descending=True, stable=True)[:, :5]  # ties go to the lowest class
            hits[name].append(best == labels[:, None])
            finite.append(logits.isfinite().all())
    if not torch.stack(finite).all():
        raise FloatingPointError("the trained model's logits are not finite; try a lower lr and head_lr")

    scores = {}
    for name, found in hits.items():
        counts = torch.cat(found).sum(0).tolist()  # hits at each rank
        scores[name] = Score(100 * counts[0] / len(images), 100 * sum(counts) / len(images), len(images))
    return scores
