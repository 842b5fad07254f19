"""Write a run's curves, accuracy by class, confused pairs and worst mistakes as one HTML page."""

from pathlib import Path

from fgvc_fast.text import printable


def run(
    run: Path, out: Path | None = None, data: Path | None = None, split: str | None = None, device: str | None = None
) -> None:
    """
    Args:
        run: The folder of a finished run.
        out: The page. Without it, report.html in the run's folder.
        data: Labelled images, in any layout that train reads. Without it, the run's.
        split: test, validation or train. Without it, the first that there is.
        device: Such as cpu or cuda:1. Without it, a GPU if there is one.
    """
    from fgvc_fast.explanation.reports import report

    print(f"wrote {printable(report(run, out=out, data=data, split=split, device=device))}")
