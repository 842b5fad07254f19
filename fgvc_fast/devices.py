"""The device that a user names."""

import torch

from fgvc_fast.validation import InputError


def open_device(name: str | None) -> torch.device:
    """The device `name`, or without one a GPU if there is one. A device that cannot compute is refused."""
    try:
        probe = torch.zeros(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu"))
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from None
    return probe.device
