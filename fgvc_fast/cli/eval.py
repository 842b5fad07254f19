"""Score a saved model: top-1, top-5, accuracy by class and the most confused pairs."""

import json
from pathlib import Path

from fgvc_fast.config import Precision
from fgvc_fast.files import atomic_write
from fgvc_fast.validation import InputError, check_range


def run(
    model: Path,
    data: Path | None = None,
    split: str | None = None,
    out: Path | None = None,
    rows: int = 10,
    procedure: str = "standard",
    batch_size: int | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    cache: Path | None = None,
) -> None:
    """
    Args:
        model: A saved model, or the folder of its run.
        data: Labelled images, in any layout that train reads. Without it, the data of the model's run.
        split: test, validation or train. Without it, the first that there is; data without splits are scored whole.
        out: A new JSON file for every class, confused pair and image.
        rows: How many of the least accurate classes and most confused pairs to print.
        procedure: Another inference procedure of the model, such as CAL's 8_views.
        batch_size: Images in a pass. Without it, the run's.
        device: Such as cpu or cuda:1. Without it, a GPU if there is one.
        precision: As for train. Without it, the run's.
        cache: Folder for the decoded images.
    """
    check_range(0, rows=rows)
    out = out and out.expanduser()
    if out and (out.is_file() or out.is_dir() or not out.parent.is_dir()):
        raise InputError(f"out must be a new file in a folder that exists, got {out}")

    from fgvc_fast.engine import evaluate

    result = evaluate(
        model, data, split=split, procedure=procedure, batch_size=batch_size, device=device, precision=precision,
        cache=cache,
    )  # fmt: skip
    print(f"{result.split}: {result.score}; mean of {len(result.per_class)} classes {result.mean_per_class:.1f}%")
    tables = {
        "Least accurate classes": [f"{top1:5.1f}% of {count:<4} {label!r}" for label, top1, count in result.per_class],
        "Most confused pairs": [f"{count:5}  {true!r} taken for {other!r}" for true, other, count in result.confusions],
    }
    for title, lines in tables.items():
        if lines[:rows]:
            print(f"\n{title}", *lines[:rows], sep="\n  ")
    if out:
        with atomic_write(out) as partial:
            partial.write_text(json.dumps(result.record(), indent=2) + "\n")
