"""A CSV file of path, label and optional split, as spreadsheets save it."""

import csv
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fgvc_fast.data.annotations import open_text
from fgvc_fast.data.dataset import DataSet, Sample, split_of
from fgvc_fast.validation import InputError

TABLE_SUFFIXES = (".csv", ".tsv")
DELIMITERS = ",;\t|"
HEADER_WITHIN = 20  # lines; titles and Excel's "sep=;" may come first
# Each column's own name, and the others that it goes by, without case, spaces or punctuation.
COLUMNS = {
    "path": r"(image|img|file|photo)s?(file)?(path|name)?s?|paths",
    "label": r"(label|class|category|species)(name|id)?|labels|classes|target",
    "split": r"splits|(sub|data)?set|partition",
}
INVISIBLE = re.compile(r"[\x00\u200b\u200e\u200f\ufeff]")  # what pasting leaves in a cell
SPELLING = re.compile(r"^0+\B|\.0+$|[\s_'’]|\b[-‐–]")  # what two ways of typing one label differ in
SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NULL!|NUM!|SPILL!)")


class Header(NamedTuple):
    """The row that names the columns. `columns` gives the positions of path, label and perhaps split."""

    line: int
    delimiter: str
    cells: list[str]
    columns: dict[str, int]


def _candidates(cells: list[str], column: str) -> list[int]:
    names = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
    exact = [position for position, name in enumerate(names) if name == column]
    return exact or [position for position, name in enumerate(names) if re.fullmatch(COLUMNS[column], name)]


def _find_header(path: Path) -> Header:
    """The first row that names a path and a label column. It also settles the delimiter."""
    with open_text(path) as file:
        lines = file.read(csv.field_size_limit()).split("\n")[:HEADER_WITHIN]
    for number, line in enumerate(lines, 1):
        for delimiter in DELIMITERS:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            found = {column: positions for column in COLUMNS if (positions := _candidates(cells, column))}
            if "path" not in found or "label" not in found:
                continue
            for column, positions in found.items():
                if len(positions) > 1:
                    names = " and ".join(repr(cells[position]) for position in positions)
                    raise InputError(f"{path}: {names} could each be the {column}; name just one column {column!r}")
            while not cells[-1]:
                cells.pop()
            return Header(number, delimiter, cells, {column: positions[0] for column, positions in found.items()})
    first = next((line for line in lines if line.strip()), "")
    raise InputError(f"{path} needs a header row such as path,label,split, but begins with {first[:80]!r}")


def _rows(path: Path, header: Header) -> Iterator[tuple[str, dict[str, str]]]:
    """Where each row that says anything is, and its cells by column."""
    with open_text(path) as file:
        lines = islice(file, header.line, None)
        reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
        while True:
            where = f"{path}, line {header.line + reader.line_num + 1}"
            try:
                cells = [cell.strip() for cell in next(reader)]
            except StopIteration:
                return
            except csv.Error as error:
                raise InputError(f"{where}: {error}; is a quotation mark left open?") from None
            if any(cells[len(header.cells) :]):
                raise InputError(f"{where}: more cells than the header has; quote any that hold {header.delimiter!r}")
            cells += [""] * len(header.cells)
            row = {column: cells[position] for column, position in header.columns.items()}
            if any("\n" in cell for cell in row.values()):
                raise InputError(f"{where}: a cell runs over several lines; is a quotation mark left open?")
            repeats_header = cells[: len(header.cells)] == header.cells
            if any(row.values()) and not repeats_header:
                yield where, row


def _lookalikes(classes: Iterable[str]) -> Iterator[str]:
    """A note on labels that are probably one class, typed in two ways or changed by a spreadsheet."""
    spellings = defaultdict(list)
    for name in classes:
        spellings[SPELLING.sub("", unicodedata.normalize("NFKC", name).casefold())].append(name)
    if groups := [" and ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]:
        yield f"the labels {groups[0]} look alike but are separate classes (such cases: {len(groups)})"


def read_table(path: Path) -> DataSet:
    """Read the table. Labels are text, sorted to number the classes, and paths start from the table's folder."""
    if path.suffix.lower() not in (*TABLE_SUFFIXES, ".txt"):
        raise InputError(f"{path} is not a folder or a CSV file; unpack an archive, or save a workbook as CSV UTF-8")
    header = _find_header(path)
    rows = list(_rows(path, header))
    has_splits = any(row.get("split") for _, row in rows)
    listed: list[tuple[str, Path, str]] = []
    unlabelled = 0
    for where, row in rows:
        split = split_of(row["split"]) if has_splits else "train"
        label = unicodedata.normalize("NFC", " ".join(INVISIBLE.sub("", row["label"]).split()))
        if not row["path"]:
            raise InputError(f"{where}: the path is empty")
        if split is None:
            raise InputError(f"{where}: the split must be train, val or test, got {row['split']!r}")
        if not label and split == "test":
            unlabelled += 1
        elif not label or SPREADSHEET_ERROR.fullmatch(label):
            raise InputError(f"{where}: {row['path']} has no label{label and f', only the error {label}'}")
        else:
            listed.append((split, path.parent / os.path.expanduser(row["path"].replace("\\", "/")), label))

    classes = sorted({label for _, _, label in listed})
    if not classes:
        raise InputError(f"{path} lists no labelled images")
    notes = list(_lookalikes(classes))
    if unlabelled:
        notes.append(f"{unlabelled} test images in {path} have no label and are left out")
    distinct = dict.fromkeys(listed)
    if repeats := len(listed) - len(distinct):
        notes.append(f"{repeats} rows of {path} repeat earlier ones and are left out")
    unused = [cell for position, cell in enumerate(header.cells) if cell and position not in header.columns.values()]
    if unused and not has_splits:
        notes.append(f"{path} has no split column, and its columns {unused} are not used")
    label_of = {name: label for label, name in enumerate(classes)}
    splits = defaultdict(list)
    for split, file, label in distinct:
        splits[split].append(Sample(file, label_of[label]))
    return DataSet.of("other", classes, splits, notes)
