"""The training loop."""

import logging
import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fgvc_fast.config import Phase, TrainConfig
from fgvc_fast.data import EpochSampler, ImageSet, Request
from fgvc_fast.engine.averaging import WeightAverage
from fgvc_fast.engine.checkpoint import Checkpoint, reading
from fgvc_fast.engine.interrupts import deferred_signals
from fgvc_fast.engine.optim import lr_factor, phase_steps
from fgvc_fast.engine.progress import Progress
from fgvc_fast.engine.ranks import Ranks
from fgvc_fast.engine.runtime import Runtime, nvtx_range
from fgvc_fast.engine.selection import Selection
from fgvc_fast.engine.step import TrainStep
from fgvc_fast.models import Objective
from fgvc_fast.models.saved import distinct_state, load_distinct_state

logger = logging.getLogger("fgvc_fast")


@dataclass
class Trainer:
    """Takes an objective from the checkpoint `start` through the rest of its run, saving it to `folder` on the way.

    A step's images, augmentation, random numbers and rates depend on its number and not on the steps before it.

    Attributes:
        began: When the run would have begun, by `time.perf_counter`, had it never been stopped.
    """

    objective: Objective[Any]
    sampler: EpochSampler
    config: TrainConfig
    runtime: Runtime
    ranks: Ranks
    progress: Progress
    selection: Selection
    start: Checkpoint
    folder: Path
    began: float

    def fit(self, images: ImageSet) -> None:
        """Take every step that is left. After Ctrl-C or SIGTERM, save and raise."""
        if self.start.tally.steps:
            with reading(self.folder):
                load_distinct_state(self.objective, self.start.objective)
            self.selection.best_weights, self.start.objective, self.start.best = self.start.best, {}, {}
        with reading(self.folder):
            self._average = WeightAverage(
                self.objective.model, self.config.average, len(self.sampler), self.start.average
            )
        self.start.average = {}
        self._next_save = time.perf_counter() + self.config.checkpoint_every
        phases = zip(self.config.phases, phase_steps(self.config.phases, len(self.sampler)), strict=True)
        with closing(images.batches(self._requests())) as batches, deferred_signals() as signals:
            for phase, steps in phases:
                if self.progress.tally.steps < steps.stop and not self._fit_phase(phase, steps, batches, signals):
                    break

    def _requests(self) -> Iterator[Request]:
        sizes, first = self.config.training_sizes, self.start.tally.steps
        for step, indices in enumerate(self.sampler.batches(first), first):
            first_draw = step * self.config.batch_size + self.sampler.part.start
            yield Request(indices, first_draw, sizes[step * len(sizes) // len(self.sampler)])

    def _fit_phase(
        self, phase: Phase, steps: range, batches: Iterator[tuple[Tensor, Tensor]], signals: list[int]
    ) -> bool:
        """Take the phase's remaining steps, and return whether the run goes on."""
        config, progress, steps_per_epoch = self.config, self.progress, self.sampler.steps_per_epoch
        train_step = TrainStep(self.objective, config, phase, self.runtime, self.ranks)
        if progress.tally.steps > steps.start:
            with reading(self.folder):
                train_step.restore(self.start.optimizer, self.start.scaler)
            self.start.optimizer = {}

        for step in range(progress.tally.steps, steps.stop):
            with nvtx_range("data"):
                images, targets = next(batches)
            self.runtime.seed(int(np.random.SeedSequence((config.seed, step, self.ranks.index)).generate_state(1)[0]))
            factor = lr_factor(step - steps.start, config=config, steps=len(steps), steps_per_epoch=steps_per_epoch)
            progress.update(train_step(images, targets, factor), config.lr * phase.lr_scale * factor)
            self._average.update(step)
            if progress.steps_in_epoch == steps_per_epoch:
                train_step.check_loss_scale()
                progress.end_epoch(self.selection.validate(progress.epoch))
                self.selection.keep_if_best(progress.tally.history)

            stop, due = self.ranks.any(bool(signals), time.perf_counter() >= self._next_save)
            if stop or due or step + 1 == len(self.sampler):  # the last, so that a kill while scoring loses nothing
                self._save(train_step if step + 1 < steps.stop else None)
            if stop:
                signals.append(signal.SIGTERM)  # for a rank that got none itself
                if self.ranks.leads:
                    command = f"fgvc-fast train --resume {shlex.quote(str(self.folder))}"
                    logger.warning(f"stopped and saved after step {step + 1}; go on with: {command}")
                return False
        return True

    def _save(self, train_step: TrainStep | None) -> None:
        """Write a checkpoint. Between phases there is no optimiser to keep."""
        self.progress.read_losses()  # a run that has diverged stops here, before it replaces a good checkpoint

        def write() -> None:
            replace(
                self.start,
                seconds=time.perf_counter() - self.began,
                tally=self.progress.tally,
                metrics_size=self.progress.log.sync() if self.progress.log else 0,
                scaler=train_step.scaler.state_dict() if train_step else {},
                objective=distinct_state(self.objective),
                optimizer=train_step.optimizer_state() if train_step else {},
                best=self.selection.best_weights,
                average=self._average.mean,
            ).write(self.folder)

        self.ranks.on_leader(write)
        self._next_save = time.perf_counter() + self.config.checkpoint_every
