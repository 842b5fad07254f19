"""The training loop."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from fgvc_fast.config import TrainConfig
from fgvc_fast.data import EpochSampler, ImageSet, Request
from fgvc_fast.engine.optim import create_optimizer, lr_factor, phase_steps
from fgvc_fast.engine.progress import Progress
from fgvc_fast.engine.runtime import Runtime, nvtx_range
from fgvc_fast.models import Objective, Step

Forward = Callable[[Tensor, Tensor], Step]


def compile_objective(objective: Objective[Any]) -> Forward:
    """Compile the whole objective, losses included, as one graph of static shapes."""
    torch.compiler.reset()  # graphs of earlier phases and runs count towards the compiler's limit
    return torch.compile(objective, fullgraph=True, dynamic=False)


def train_step(
    forward: Forward, batch: tuple[Tensor, Tensor], optimizer: Optimizer, runtime: Runtime, clip: float | None
) -> Step:
    """One update. It never waits for the device."""
    with nvtx_range("forward"), runtime.autocast():
        step = forward(*batch)
    with nvtx_range("backward"):
        step.loss.backward()
    with nvtx_range("optimizer"):
        if clip is not None:
            torch.nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], clip)
        optimizer.step()
        optimizer.zero_grad()
    return step


def fit(
    objective: Objective[Any], images: ImageSet, sampler: EpochSampler, config: TrainConfig, runtime: Runtime
) -> list[dict[str, Any]]:
    """Train the objective's model through every phase, and return a record of each epoch."""
    objective.train()
    sizes = config.training_sizes
    batches = images.batches(
        Request(indices, step * config.batch_size, sizes[step * len(sizes) // len(sampler)])
        for step, indices in enumerate(sampler)
    )
    progress = Progress(config.epochs, sampler.steps_per_epoch, config.batch_size, config.log_every)
    with closing(batches), closing(progress):
        for phase, steps in zip(config.phases, phase_steps(config.phases, len(sampler)), strict=True):
            objective.model.backbone.requires_grad_(not phase.freeze_backbone)
            forward = compile_objective(objective) if runtime.compile else objective
            optimizer = create_optimizer(objective.model, config, phase)
            factor = partial(lr_factor, config=config, steps=steps, steps_per_epoch=sampler.steps_per_epoch)
            schedule = LambdaLR(optimizer, factor)
            for _ in range(steps):
                with nvtx_range("data"):
                    batch = next(batches)
                progress.update(train_step(forward, batch, optimizer, runtime, config.clip_grad_norm))
                schedule.step()
    return progress.history
