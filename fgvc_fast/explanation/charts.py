"""The report's charts, as SVG."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Curves = Mapping[str, Sequence[tuple[int, float]]]  # each curve's epochs and values


def _axes(x_label: str) -> Axes:
    axes = Figure((4.2, 2.9), layout="constrained").subplots()
    axes.set_xlabel(x_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e4e4e4")
    axes.set_axisbelow(True)
    return axes


def _svg(axes: Axes) -> bytes:
    file = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # the browser sets the text, in any script
        axes.figure.figure.savefig(file, format="svg")
    return file.getvalue()


def _by_epoch(curves: Curves) -> bytes:
    axes = _axes("epoch")
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), label=name, marker="o", markersize=3 if len(points) < 40 else 0)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.update_datalim([(1, 0)])
    axes.autoscale()
    if len(curves) > 1:
        axes.figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize="small")
    return _svg(axes)


def training_charts(history: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, bytes]]:
    """A title and a chart for the losses, the validation scores if there are any, and the speed."""
    terms = dict.fromkeys(term for row in history for term in row["losses"])
    losses = {term: [(row["epoch"], row["losses"][term]) for row in history if term in row["losses"]] for term in terms}
    if len(terms) > 1:
        losses = {"total": [(row["epoch"], sum(row["losses"].values())) for row in history]} | losses
    yield "Training loss", _by_epoch(losses)
    if validated := [row for row in history if row.get("validation")]:
        scores = {f"top-{k}": [(row["epoch"], row["validation"][f"top{k}"]) for row in validated] for k in (1, 5)}
        yield "Validation accuracy, %", _by_epoch(scores)
    yield "Images a second", _by_epoch({"speed": [(row["epoch"], row["images_per_second"]) for row in history]})


def accuracy_histogram(accuracies: Sequence[float]) -> bytes:
    """How many classes reach each accuracy, in percent."""
    axes = _axes("top-1, %")
    axes.hist(accuracies, range(0, 101, 10), edgecolor="white")
    axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return _svg(axes)
