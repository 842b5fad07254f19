"""Optimisers and learning-rate schedules."""

import itertools
import math
from typing import Any

import torch
from torch.optim import Optimizer

from fgvc_fast.config import Phase, TrainConfig
from fgvc_fast.models import Model

SGD_MOMENTUM = 0.9


def phase_steps(phases: tuple[Phase, ...], total: int) -> list[range]:
    """Divide `total` steps among the phases by their shares."""
    shares = list(itertools.accumulate(phase.share for phase in phases))
    ends = [round(total * share / shares[-1]) for share in shares]
    return [range(start, end) for start, end in itertools.pairwise([0, *ends])]


def create_optimizer(model: Model[Any], config: TrainConfig, phase: Phase) -> Optimizer:
    """A fused optimiser over the trainable parameters, with one rate for the backbone and one for the head."""
    in_backbone = set(model.backbone.parameters())
    head_lr = config.lr if config.head_lr is None else config.head_lr
    weight_decay = config.weight_decay if phase.weight_decay is None else phase.weight_decay
    groups: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            lr = phase.lr_scale * (config.lr if parameter in in_backbone else head_lr)
            decays = config.optimizer == "sgd" or parameter.ndim > 1
            groups.setdefault((lr, weight_decay * decays), []).append(parameter)
    settings = [{"params": members, "lr": lr, "weight_decay": decay} for (lr, decay), members in groups.items()]
    if config.optimizer == "sgd":
        optimizer = torch.optim.SGD(settings, momentum=SGD_MOMENTUM, fused=True)
        # Left to the fused kernel, the momentum stays uninitialised if float16's loss scaling skips the first step.
        for parameter in itertools.chain(*groups.values()):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer
    return torch.optim.AdamW(settings, fused=True)


def lr_factor(step: int, *, config: TrainConfig, steps: int, steps_per_epoch: int) -> float:
    """The share of the peak learning rates to use at `step` of a phase of `steps` steps."""
    warmup = int(config.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    periods = step / steps_per_epoch / config.decay_every
    match config.schedule:
        case "constant":
            return 1.0
        case "cosine":
            return (1 + math.cos(math.pi * (step - warmup) / max(steps - warmup, 1))) / 2
        case "step":
            return config.decay_factor ** math.floor(periods)
        case "exponential":
            return config.decay_factor**periods
        case "milestones":
            return config.decay_factor ** sum(step >= share * steps for share in config.decay_at)
