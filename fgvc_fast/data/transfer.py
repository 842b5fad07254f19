"""Copies from the host to a device, none of which makes the host wait.

Pinned buffers come from torch's allocator, which lends one out again only after the copies that read it have ended.
"""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """A small array on the device, copied in order with the work of the current stream."""
    host = torch.from_numpy(values)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)


class Conveyor:
    """Carries large buffers to a device. A GPU receives them on a stream of their own, while it computes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def buffer(self, *shape: int) -> Tensor:
        """Host bytes to fill, and then to send once."""
        return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=self.stream is not None)

    def send(self, buffer: Tensor) -> Tensor:
        """The buffer's content on the device, for use on the current stream."""
        if self.stream is None:
            return buffer.to(self.device)
        current = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self.stream):
            arrived = buffer.to(self.device, non_blocking=True)
        current.wait_stream(self.stream)
        arrived.record_stream(current)  # or the next copy could overwrite it while `current` still reads it
        return arrived
