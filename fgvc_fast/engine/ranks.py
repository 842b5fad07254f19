"""The processes of a run: one, or the ranks that `torchrun` started."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")

HOST_TIMEOUT = timedelta(hours=24)  # one machine may decode a whole data set, or compile, while the others wait


def launched_by_torchrun() -> bool:
    """Whether the environment describes this process as one of several ranks."""
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


@dataclass(frozen=True)
class Ranks:
    """This process's place among `count`. Every rank must call the methods, in the same order.

    Plain values travel between the hosts in a group of their own, so that agreeing on one never waits for a device.
    """

    index: int = 0
    count: int = 1
    hosts: Any = None

    @classmethod
    @contextmanager
    def join(cls, device: torch.device) -> Iterator[Self]:
        """Join the program's process group, or else the one that `torchrun` describes, if there is either."""
        joined = dist.is_available() and dist.is_initialized()
        if not joined and not launched_by_torchrun():
            yield cls()
            return
        if not joined:
            dist.init_process_group(dist.get_default_backend_for_device(device), timeout=HOST_TIMEOUT)
        hosts = dist.new_group(backend="gloo", timeout=HOST_TIMEOUT)
        yield cls(dist.get_rank(), dist.get_world_size(), hosts)
        # Not after an error, when other ranks may never arrive. The default group stays for the program's next run.
        dist.destroy_process_group(hosts)
        if not joined:
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)

    @property
    def leads(self) -> bool:
        """Whether this is the one rank that reads and writes the run's folder and reports to the user."""
        return self.index == 0

    def collect(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self.hosts)
        return values

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank has it set. This is cheap enough for every step."""
        votes = torch.tensor(flags, dtype=torch.int32)
        if self.count > 1:
            dist.all_reduce(votes, group=self.hosts)
        return votes.bool().tolist()

    def on_leader(self, work: Callable[[], T]) -> T:
        """Do `work` on the leading rank alone, and give every rank its result or its error."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome = [work()]
            except Exception as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, 0, self.hosts)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def mean(self, tensor: Tensor) -> Tensor:
        """The mean over ranks of a tensor on the device."""
        return self.concatenate(tensor[None]).mean(0)

    def concatenate(self, rows: Tensor) -> Tensor:
        """Every rank's rows, of which each has equally many, on the device."""
        if self.count == 1:
            return rows
        parts = [rows.new_empty(rows.shape) for _ in range(self.count)]
        dist.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    def share_buffers(self, module: nn.Module) -> None:
        """Give every rank the leader's buffers: BatchNorm's running statistics differ between ranks."""
        for buffer in module.buffers() if self.count > 1 else ():
            dist.broadcast(buffer, 0)


ALONE = Ranks()
