"""Count a data set's images, and list the unreadable ones and the duplicates."""

from pathlib import Path

import jsonargparse

from fgvc_fast.text import printable
from fgvc_fast.validation import InputError


def add_arguments(parser: jsonargparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, nargs="?", help="A folder or CSV file, in any layout that train reads.")
    parser.add_argument("--data", type=Path, help="The same, spelt as for train.")


def run(path: Path | None = None, data: Path | None = None) -> int:
    if (path is None) == (data is None):
        raise InputError("give one folder or CSV file to check")

    from fgvc_fast.data import list_dataset
    from fgvc_fast.data.audit import audit

    dataset = list_dataset(path or data)
    counts, faults, notes = audit(dataset)

    def print_row(cells: list[object], name: str) -> None:
        print(*(f"{cell:>10}" for cell in cells), "", printable(name))

    print_row([*counts] if dataset.held_out else ["images"], "class")
    for label, name in enumerate(dataset.classes):
        print_row([by_class[label] for by_class in counts.values()], name)
    print_row([by_class.total() for by_class in counts.values()], f"in {len(dataset.classes)} classes")
    for kind, messages in (("note", notes), ("fault", faults)):
        for message in messages:
            print(f"{kind}: {printable(message)}")
    print(f"faults: {len(faults) or 'none'}")
    return 2 if faults else 0
