"""What a result records beside its settings, so that it can be repeated and read rightly."""

import platform
from typing import Any

import PIL
import timm
import torch
import torchvision
from torch.nn.modules.batchnorm import _BatchNorm

from fgvc_fast import __version__, ops
from fgvc_fast.config import TrainConfig
from fgvc_fast.data import DataSet
from fgvc_fast.engine.ranks import Ranks
from fgvc_fast.engine.runtime import Runtime
from fgvc_fast.models import Objective

FEW_FOR_BATCHNORM = 8


def versions() -> dict[str, str]:
    """The versions that results depend on."""
    libraries = {module.__name__: str(module.__version__) for module in (torch, torchvision, timm, PIL)}
    return {"fgvc_fast": __version__, **libraries, "python": platform.python_version()}


def describe_environment(config: TrainConfig, runtime: Runtime, ranks: Ranks) -> dict[str, Any]:
    """Hardware, the division of the batch, the starting weights, precision and versions."""
    return runtime.describe() | {
        "ranks": ranks.count,
        "total_batch": config.batch_size,
        "images_per_pass": config.pass_size(ranks.count),
        "weights": config.backbone if config.pretrained else None,
        "versions": versions(),
        "backends": {op: by_device.get(runtime.device.type) for op, by_device in ops.describe_backends().items()},
    }


def notes_on_run(config: TrainConfig, dataset: DataSet, objective: Objective[Any], pass_size: int) -> list[str]:
    """What to bear in mind when reading the scores."""
    notes = [*objective.notes, *dataset.notes]
    if "test" not in dataset.held_out:
        notes.append("the score is on a validation split, not a test split")
    if config.pretrained and config.dataset in ("cub", "dogs"):
        notes.append("this data set overlaps ImageNet, so pretrained weights may have seen the scored images")
    has_batchnorm = any(isinstance(module, _BatchNorm) for module in objective.model.modules())
    if has_batchnorm and pass_size < min(config.batch_size, FEW_FOR_BATCHNORM):
        notes.append(f"BatchNorm takes its statistics from only {pass_size} images, as the batch is divided")
    return notes
