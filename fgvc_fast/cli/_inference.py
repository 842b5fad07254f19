"""What the commands that run a saved model on images share."""

from typing import TYPE_CHECKING, Any

import jsonargparse

if TYPE_CHECKING:
    from fgvc_fast.models import Model


def add_model_and_images(parser: jsonargparse.ArgumentParser, *, batched: bool = True) -> None:
    parser.add_argument("model", help="A saved model, or the folder of its run.")
    parser.add_argument("images", nargs="+", help="Files, and folders that are searched at every depth.")
    if batched:
        parser.add_argument("--batch_size", type=int, default=16, help="Images in a forward pass.")
    parser.add_argument("--device", help="Such as cpu or cuda:1. Without it, a GPU if there is one.")


def open_model(path: str, device: str | None) -> "Model[Any]":
    """The saved model on the device, for inference only."""
    import torch

    from fgvc_fast.devices import open_device
    from fgvc_fast.models import load

    target = open_device(device)
    return load(path).to(target).to(memory_format=torch.channels_last)
