"""The references compute in at least float32, as the kernels do."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def widen(tensor: Tensor, *others: Tensor) -> Tensor:
    """`tensor` in float64 if any argument is, and otherwise in float32."""
    return tensor.double() if any(each.dtype is torch.float64 for each in (tensor, *others)) else tensor.float()


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    device_type = tensor.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()
