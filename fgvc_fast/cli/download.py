"""Download FGVC-Aircraft or Flowers-102 from its makers, through torchvision."""

from pathlib import Path
from typing import Literal


def run(dataset: Literal["aircraft", "flowers"], folder: Path) -> None:
    """
    Args:
        dataset: Which one.
        folder: Where to put it, in a folder of its own.
    """
    from torchvision.datasets import FGVCAircraft, Flowers102

    from fgvc_fast.data import read_dataset

    download, name = {"aircraft": (FGVCAircraft, "fgvc-aircraft-2013b"), "flowers": (Flowers102, "flowers-102")}[
        dataset
    ]
    folder = folder.expanduser()
    try:
        download(folder, download=True)
    except (RuntimeError, OSError, EOFError) as error:
        raise OSError(f"could not download {dataset} to {folder / name}: {error}") from None
    read_dataset(folder / name)  # torchvision takes a half-unpacked archive for a whole one
    print(f"train on it with --data {folder / name}")
