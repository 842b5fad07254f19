"""Losses and speed, read from the device only at log points."""

import copy
import logging
import math
import time
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from fgvc_fast.config import TrainConfig
from fgvc_fast.engine.metrics import MetricsLog
from fgvc_fast.engine.ranks import Ranks
from fgvc_fast.engine.runtime import Runtime

logger = logging.getLogger("fgvc_fast")


@dataclass
class Tally:
    """How far a run has come, in plain values. The sums are of each loss term, in this epoch and since the last log."""

    steps: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    epoch_seconds: float = 0.0
    epoch_sums: dict[str, float] = field(default_factory=dict)
    recent_steps: int = 0
    recent_sums: dict[str, float] = field(default_factory=dict)


def _means(sums: dict[str, float], steps: int) -> dict[str, Any]:
    return {"loss": sum(sums.values()) / steps, "losses": {name: total / steps for name, total in sums.items()}}


class Progress:
    """Keeps the tally, shows a bar, feeds the log if this rank has one, and stops a run that has diverged."""

    def __init__(
        self,
        tally: Tally,
        steps_per_epoch: int,
        config: TrainConfig,
        runtime: Runtime,
        ranks: Ranks,
        log: MetricsLog | None,
    ) -> None:
        self.tally, self.steps_per_epoch, self.log = copy.deepcopy(tally), steps_per_epoch, log
        self.config, self.runtime, self.ranks = config, runtime, ranks
        self._unread: list[dict[str, Tensor]] = []
        self._clock = time.perf_counter()
        total, hidden = config.epochs * steps_per_epoch, None if ranks.leads else True
        self._bar = tqdm(initial=tally.steps, total=total, unit="step", leave=False, disable=hidden)

    @property
    def epoch(self) -> int:
        """The number of the epoch that has not been ended yet, from 1."""
        return len(self.tally.history) + 1

    @property
    def steps_in_epoch(self) -> int:
        """How many of its steps are done."""
        return self.tally.steps - len(self.tally.history) * self.steps_per_epoch

    def update(self, losses: dict[str, Tensor], lr: float) -> None:
        """Count one step, which was taken at the backbone's rate `lr`."""
        tally = self.tally
        tally.steps += 1
        self._unread.append(losses)
        self._bar.update()
        if self.steps_in_epoch % self.config.log_every == 0 or self.steps_in_epoch == self.steps_per_epoch:
            self.read_losses()
            self._bar.set_description_str(self._summary())
            if self.log:
                self.log.write("step", tally.steps, self.epoch, lr=lr, **_means(tally.recent_sums, tally.recent_steps))
            tally.recent_steps, tally.recent_sums = 0, {}

    def read_losses(self) -> None:
        """Wait for the device, check every loss so far, and bring the tally up to date."""
        if not self._unread:
            return
        tally, unread, self._unread = self.tally, self._unread, []
        values = self.ranks.mean(torch.stack([value for losses in unread for value in losses.values()]))
        for step, row in enumerate(values.view(len(unread), -1).tolist(), tally.steps - len(unread) + 1):
            for name, value in zip(unread[0], row, strict=True):
                if not math.isfinite(value):
                    advice = self.runtime.divergence_advice
                    raise FloatingPointError(f"the {name} loss is {value} at step {step}; {advice}")
                for sums in (tally.epoch_sums, tally.recent_sums):
                    sums[name] = sums.get(name, 0.0) + value
        before, self._clock = self._clock, time.perf_counter()
        tally.epoch_seconds += self._clock - before
        tally.recent_steps += len(unread)

    def end_epoch(self, validation: dict[str, Any] | None) -> None:
        """Record the epoch, with its score if it was validated."""
        record = {"epoch": self.epoch, "step": self.tally.steps, **_means(self.tally.epoch_sums, self.steps_per_epoch)}
        record["images_per_second"], summary = self._speed(), self._summary()
        if validation:
            record["validation"] = validation
            summary += f", {validation['split']} top-1 {validation['top1']:.1f}%"
        if self.log:
            self.log.write("epoch", **record)
            with tqdm.external_write_mode():
                logger.info(summary)
        self.tally = replace(self.tally, history=[*self.tally.history, record], epoch_seconds=0.0, epoch_sums={})
        self._clock = time.perf_counter()  # validation does not count towards the speed

    def close(self) -> None:
        """Remove the bar."""
        self._bar.close()

    def _speed(self) -> float:
        return self.steps_in_epoch * self.config.batch_size / self.tally.epoch_seconds

    def _summary(self) -> str:
        loss = sum(self.tally.epoch_sums.values()) / self.steps_in_epoch
        return f"epoch {self.epoch}/{self.config.epochs}, loss {loss:.3f}, {self._speed():.0f} images/s"
