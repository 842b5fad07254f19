"""A finished run as one HTML page that needs no other file."""

import base64
import heapq
import io
import json
import re
from collections.abc import Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from fgvc_fast.devices import open_device
from fgvc_fast.engine import evaluate
from fgvc_fast.engine.evaluation import Confusion, Evaluation, ScoredImage
from fgvc_fast.engine.result import open_result
from fgvc_fast.explanation.charts import accuracy_histogram, training_charts
from fgvc_fast.explanation.explanations import explain
from fgvc_fast.files import atomic_write
from fgvc_fast.models import Model, load
from fgvc_fast.models.saved import MODEL_FILE
from fgvc_fast.text import printable
from fgvc_fast.validation import InputError

REPORT_FILE = "report.html"
SIGNATURE = "<!doctype html><!-- fgvc_fast report -->"  # tells a page that may be replaced from a user's file
PAIRS, EXAMPLES_PER_PAIR, MISTAKES = 8, 3, 12
THUMBNAIL_SIDE = 280

_by_probability = attrgetter("probability")


class Picture(NamedTuple):
    """An embedded image and its caption."""

    caption: str
    uri: str


class Pair(NamedTuple):
    """Images that were confused, and for comparison one of each of the two classes that was not."""

    confusion: Confusion
    mistaken: list[Picture]
    correct: list[Picture]


class Mistake(NamedTuple):
    """A wrong answer, with the photograph and then the evidence for that answer."""

    image: ScoredImage
    pictures: list[Picture]


def _embed(caption: str, kind: str, content: bytes) -> Picture:
    return Picture(caption, f"data:image/{kind};base64,{base64.b64encode(content).decode()}")


def _thumbnail_size(picture: Image.Image) -> tuple[int, int]:
    scale = THUMBNAIL_SIDE / max(picture.size)
    return max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)


def _thumbnail(caption: str, picture: Image.Image) -> Picture:
    file, small = io.BytesIO(), picture.resize(_thumbnail_size(picture))
    small.info.clear()  # no metadata of the photograph goes into the page
    small.save(file, "JPEG", quality=80, optimize=True)
    return _embed(caption, "jpeg", file.getvalue())


def _file_name(image: ScoredImage) -> str:
    source = image.sample.source
    return source.name if isinstance(source, Path) else "generated image"


def _pair(confusion: Confusion, evaluation: Evaluation) -> Pair:
    def surest(count: int, label: str, predicted: str) -> list[ScoredImage]:
        images = (image for image in evaluation.images if (image.label, image.predicted) == (label, predicted))
        return heapq.nlargest(count, images, _by_probability)

    mistaken = surest(EXAMPLES_PER_PAIR, confusion.label, confusion.predicted)
    correct = [image for label in (confusion.label, confusion.predicted) for image in surest(1, label, label)]
    return Pair(
        confusion,
        [_thumbnail(_file_name(image), image.sample.picture()) for image in mistaken],
        [_thumbnail(image.label, image.sample.picture()) for image in correct],
    )


def _mistakes(model: Model[Any], evaluation: Evaluation) -> Iterator[Mistake]:
    wrong = (image for image in evaluation.images if image.predicted != image.label)
    for image in heapq.nlargest(MISTAKES, wrong, _by_probability):
        photograph = image.sample.picture()
        (explanation,) = explain(model, photograph, label=image.predicted, progress=False)
        pictures = [(_file_name(image), photograph), *explanation.draw(_thumbnail_size(photograph)).items()]
        yield Mistake(image, [_thumbnail(*picture) for picture in pictures])


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Dotted names and their values. A path keeps only its last part, because pages get passed around."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        elif isinstance(value, str):
            yield prefix + name, Path(value).name if Path(value).is_absolute() else value
        elif value is not None:
            yield prefix + name, json.dumps(value)


def _describe_run(folder: Path) -> dict[str, Any]:
    """What the page takes from the run's result file."""
    with open_result(folder) as result:
        hardware = {name: value for name, value in result["environment"].items() if name != "backends"}
        above_data = re.escape(str(Path(result["config"]["data"] or ".").parent).rstrip("/") + "/")
        return {
            "name": folder.resolve().name,
            "epochs": len(result["history"]),
            "saved_epoch": result.get("epoch", len(result["history"])),
            "seconds": result["seconds"],
            "notes": [re.sub(rf"(?<!\S){above_data}", "", note) for note in result["notes"]],
            "settings": list(_flatten(result["config"] | hardware)),
            "charts": [_embed(title, "svg+xml", chart) for title, chart in training_charts(result["history"])],
        }


def _check_destination(out: Path) -> None:
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"out must be a file in a folder that exists, got {out}")
    if out.is_file():
        with out.open("rb") as file:
            if not SIGNATURE.encode().startswith(file.read(len(SIGNATURE))):
                raise InputError(f"{out} exists and is not a report; choose another out")


def report(
    run: str | Path,
    *,
    out: str | Path | None = None,
    data: str | Path | None = None,
    split: str | None = None,
    device: str | None = None,
) -> Path:
    """Score a run's model again and write the page, by default into the run's folder. Returns its path.

    `data`, `split` and `device` are those of `evaluate`. An earlier report is replaced, and no other file is.
    """
    folder = Path(run).expanduser()
    folder = folder.parent if folder.name == MODEL_FILE else folder
    description = _describe_run(folder)
    destination = folder / REPORT_FILE if out is None else Path(out).expanduser()
    _check_destination(destination)
    evaluation = evaluate(folder, data, split=split, device=device)
    model = load(folder / MODEL_FILE).to(open_device(device))

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(value),  # a macro's result is markup
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    histogram = accuracy_histogram([row.top1 for row in evaluation.per_class])
    page = templates.get_template("report.html.jinja").render(
        run=description,
        spec=model.spec,
        evaluation=evaluation,
        histogram=_embed("Classes at each accuracy", "svg+xml", histogram),
        taken_for={confusion.label: confusion for confusion in reversed(evaluation.confusions)},
        pairs=[_pair(confusion, evaluation) for confusion in evaluation.confusions[:PAIRS]],
        mistakes=list(_mistakes(model, evaluation)),
    )
    with atomic_write(destination) as partial:
        partial.write_text(SIGNATURE + page, encoding="utf-8")
    return destination
