"""The list and MATLAB files that official data sets come with."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from fgvc_fast.validation import InputError


def require(root: Path, title: str, *names: str, advice: str = "") -> None:
    """Refuse a copy of the data set `title` that lacks any of these files, naming them all."""
    if missing := [name for name in names if not (root / name).exists()]:
        raise InputError(f"{root} looks like {title} but lacks {', '.join(missing)}{advice}")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open UTF-8 text, with or without a byte-order mark."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    with open_text(path) as file:
        lines = [(number, line.strip()) for number, line in enumerate(file, 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} is empty")
    return lines


def read_list(path: Path) -> dict[int, str]:
    """Read lines of the form `id value`."""
    values: dict[int, str] = {}
    for number, line in read_lines(path):
        match line.split(maxsplit=1):
            case [key, value] if key.isdecimal() and int(key) not in values:
                values[int(key)] = value
            case _:
                raise InputError(f"{path}, line {number}: expected a new id and its value, got {line[:80]!r}")
    return values


def read_mat(path: Path, *names: str) -> list[list[Any]]:
    """Read vectors from a MATLAB file. The name `a.b` stands for the field b of the struct array a."""
    from scipy.io import loadmat  # slow to import, and most runs need none

    try:
        variables = loadmat(path, squeeze_me=True)
    except Exception as error:  # a damaged file raises almost anything
        raise InputError(f"cannot read {path} as a MATLAB file: {error}") from None
    vectors = []
    for name in names:
        variable, _, field = name.partition(".")
        try:
            vectors.append(np.ravel(variables[variable][field] if field else variables[variable]).tolist())
        except (LookupError, ValueError, TypeError):
            raise InputError(f"{path} holds no list {name!r}, as the official file does") from None
    return vectors


def from_one(numbers: Iterable[Any], count: int, path: Path) -> list[int]:
    """Turn the numbers 1 to `count`, as the file `path` gives them, into indices."""
    indices = []
    for number in numbers:
        if number not in range(1, count + 1):
            raise InputError(f"{path} holds {number!r} where a number from 1 to {count} belongs")
        indices.append(int(number) - 1)
    return indices
