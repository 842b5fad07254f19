"""Losses and speed, read from the device only at log points."""

import logging
import math
import time
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from fgvc_fast.models import Step

logger = logging.getLogger("fgvc_fast")


class Progress:
    """Shows a progress bar, keeps a record of each epoch in `history`, and stops a run that has diverged."""

    def __init__(self, epochs: int, steps_per_epoch: int, batch_size: int, log_every: int) -> None:
        self.epochs = epochs
        self.steps_per_epoch = steps_per_epoch
        self.batch_size = batch_size
        self.log_every = log_every
        self.history: list[dict[str, Any]] = []
        self.steps = 0
        self._unread: list[Tensor] = []
        self._sums: Counter[str] = Counter()
        self._epoch_start = time.perf_counter()
        self._bar = tqdm(total=epochs * steps_per_epoch, unit="step", leave=False, disable=None)

    def update(self, step: Step) -> None:
        """Count one step."""
        self.steps += 1
        self._bar.update()
        self._unread.append(torch.stack(list(step.losses.values())))
        done = (self.steps - 1) % self.steps_per_epoch + 1
        if len(self._unread) == self.log_every or done == self.steps_per_epoch:
            self._read(list(step.losses))
            self._report(done)

    def close(self) -> None:
        """Remove the bar."""
        self._bar.close()

    def _read(self, names: list[str]) -> None:
        rows = torch.stack(self._unread).tolist()  # the loop's only wait for the device
        self._unread.clear()
        for number, row in enumerate(rows, self.steps - len(rows) + 1):
            losses = dict(zip(names, row, strict=True))
            for name, value in losses.items():
                if not math.isfinite(value):
                    raise FloatingPointError(f"the {name} loss is {value} at step {number}; try a lower lr and head_lr")
            self._sums.update(losses)

    def _report(self, done: int) -> None:
        """Show the means of the epoch's first `done` steps, and record them if it is over."""
        epoch, now = len(self.history) + 1, time.perf_counter()
        speed = done * self.batch_size / (now - self._epoch_start)
        losses = {name: total / done for name, total in self._sums.items()}
        summary = f"epoch {epoch}/{self.epochs}, loss {sum(losses.values()):.3f}, {speed:.0f} images/s"
        self._bar.set_description_str(summary)
        if done == self.steps_per_epoch:
            self.history.append({"epoch": epoch, "losses": losses, "images_per_second": speed})
            self._sums.clear()
            self._epoch_start = now
            with tqdm.external_write_mode():
                logger.info(summary)
