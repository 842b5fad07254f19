"""Save the features that a model classifies, for retrieval."""

from pathlib import Path
from typing import Any

import jsonargparse

from fgvc_fast.cli._inference import add_model_and_images, open_model
from fgvc_fast.files import atomic_write
from fgvc_fast.text import printable
from fgvc_fast.validation import InputError

FORMAT_VERSION = 1


def add_arguments(parser: jsonargparse.ArgumentParser) -> None:
    add_model_and_images(parser)
    parser.add_argument("--out", required=True, help="A NumPy .npz file for the arrays features and paths.")


def run(model: str, images: list[str], out: str, device: str | None = None, **options: Any) -> int:
    if Path(out).suffix != ".npz":
        raise InputError(f"the name after --out must end in .npz, got {out}")

    import numpy as np

    from fgvc_fast.inference import embed

    with atomic_write(out) as partial, partial.open("wb") as file:
        embeddings = embed(open_model(model, device), images, **options)
        if not embeddings.paths:
            raise InputError("no image could be read")
        paths = np.array(embeddings.paths, dtype=str)
        np.savez(file, format_version=FORMAT_VERSION, features=embeddings.features.numpy(), paths=paths)
    print(f"saved features of shape {list(embeddings.features.shape)} to {printable(out)}")
    return 1 if embeddings.errors else 0
