"""Draw a model's evidence on photographs."""

from pathlib import Path
from typing import Literal

import jsonargparse

from fgvc_fast.cli._inference import add_model_and_images, open_model
from fgvc_fast.text import printable


def add_arguments(parser: jsonargparse.ArgumentParser) -> None:
    add_model_and_images(parser, batched=False)
    parser.add_argument("--out", default="explanations", help="Folder for the pictures. No file in it is replaced.")
    parser.add_argument("--label", help="The class to explain. Without it, the predicted one.")
    parser.add_argument("--format", type=Literal["jpg", "png"], default="jpg", help="Of the pictures.")


def run(
    model: str,
    images: list[str],
    out: str = "explanations",
    label: str | None = None,
    format: str = "jpg",
    device: str | None = None,
) -> int:
    from tqdm import tqdm

    from fgvc_fast.explanation import iter_explanations
    from fgvc_fast.explanation.folder import PictureFolder
    from fgvc_fast.inference.batches import list_sources

    destination = Path(out).expanduser()

    def is_output(path: object) -> bool:
        return Path(str(path)).expanduser().resolve().is_relative_to(destination.resolve())

    # A search does not descend into the output folder, or a second run would explain the first one's pictures.
    files = [file for given in images for file in list_sources(given) if is_output(given) or not is_output(file)]
    explanations = iter_explanations(open_model(model, device), files, label=label)
    folder, status = PictureFolder(destination, format), 0
    for explanation in explanations:
        if explanation.error or explanation.path is None:
            status = 1
            continue
        written = folder.write(explanation.path.stem, explanation.draw())
        heading = f"{explanation.path}: {explanation.label} ({explanation.probability:.1%})"
        tqdm.write("\n  ".join(map(printable, [heading, *written])))
    return status
