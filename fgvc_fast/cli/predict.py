"""Name the likeliest classes of images."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal
from unicodedata import east_asian_width

import jsonargparse

from fgvc_fast.cli._inference import add_model_and_images, open_model
from fgvc_fast.text import printable, spreadsheet_cell

if TYPE_CHECKING:
    from fgvc_fast.inference import Prediction

Format = Literal["table", "json", "csv"]


def add_arguments(parser: jsonargparse.ArgumentParser) -> None:
    add_model_and_images(parser)
    parser.add_argument("--top_k", type=int, default=5, help="Classes to list for each image.")
    parser.add_argument("--format", type=Format, default="table", help="A table to read, or JSON or CSV for programs.")


def _columns(text: str) -> int:
    return sum(1 + (east_asian_width(character) in "WF") for character in text)


def _print_table(predictions: Iterable["Prediction"], classes: list[str]) -> None:
    width = max(_columns(printable(name)) for name in [*classes, "class"])

    def row(probability: str, label: str, image: str) -> None:
        print(f"{probability:>11}  {label}{' ' * (width - _columns(label))}  {image}".rstrip())

    row("probability", "class", "image")
    for prediction in predictions:
        for rank, (label, probability) in enumerate(prediction.top_k):
            row(f"{probability:.1%}", printable(label), "" if rank else printable(prediction.path))


def _print_json(predictions: Iterable["Prediction"]) -> None:
    print("[", end="")
    for index, prediction in enumerate(predictions):
        record = vars(prediction) | {"top_k": [candidate._asdict() for candidate in prediction.top_k]}
        print("," if index else "", json.dumps(record, default=str), sep="\n", end="")
    print("\n]")


def _print_csv(predictions: Iterable["Prediction"], ranks: int) -> None:
    suffixes = ["", *(f"_{rank}" for rank in range(2, ranks + 1))]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", *(name + suffix for suffix in suffixes for name in ("label", "probability")), "error"])
    for prediction in predictions:
        cells = [cell for label, chance in prediction.top_k for cell in (spreadsheet_cell(label), f"{chance:.6g}")]
        error = spreadsheet_cell(prediction.error or "")
        writer.writerow([spreadsheet_cell(prediction.path), *(cells or [""] * 2 * ranks), error])


def run(
    model: str, images: list[str], device: str | None = None, format: Format = "table", top_k: int = 5, **options: Any
) -> int:
    from fgvc_fast.inference import iter_predictions

    network = open_model(model, device)
    predictions = iter_predictions(network, images, top_k=top_k, **options)
    status = 0

    def watched() -> Iterator["Prediction"]:
        nonlocal status
        for prediction in predictions:
            status |= prediction.error is not None
            yield prediction
            sys.stdout.flush()

    if format == "table":
        _print_table(watched(), network.classes)
    elif format == "json":
        _print_json(watched())
    else:
        _print_csv(watched(), min(top_k, len(network.classes)))
    return status
