"""Checks on what users give us, and the error that reports a failed one."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import jsonargparse
from jsonargparse.typing import register_type

from fgvc_fast.text import printable

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Settings = TypeVar("Settings", bound="DataclassInstance")


class InputError(ValueError):
    """A setting, data set or file cannot be used. The message is one line and says why."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(" ".join(line.strip() for line in message.splitlines())))


def check_name(kind: str, name: str, known: Collection[str]) -> None:
    """Refuse a name that is not known, suggesting the nearest ones."""
    if name not in known:
        nearest = difflib.get_close_matches(name, known) or sorted(known)[:30]
        raise InputError(f"unknown {kind} {name!r}; try {', '.join(nearest)}")


def check_range(low: float, high: float = math.inf, **values: float | None) -> None:
    """Refuse any value that is set and is not a finite number in [low, high]."""
    for name, value in values.items():
        if value is not None and not (math.isfinite(value) and low <= value <= high):
            wanted = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise InputError(f"{name} must be {wanted}, got {value}")


def check_format(header: Mapping[str, Any], newest: int) -> None:
    """Refuse a stored file that a later release wrote."""
    if header["format_version"] > newest:
        raise InputError(f"its format {header['format_version']} is newer than this fgvc_fast reads; upgrade")


@cache
def _parser(schema: type) -> jsonargparse.ArgumentParser:
    """Making one reads the class's source, which takes longer than any parse."""
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(schema)
    return parser


def build_settings(schema: type[Settings], values: Mapping[str, Any], kind: str) -> Settings:
    """Make the dataclass `schema` from plain values, checking names and types."""
    if not isinstance(values, Mapping):
        raise InputError(f"expected each {kind} with its name, got {values!r}")
    defaults = {field.name: field.default for field in dataclasses.fields(schema)}
    for name, value in values.items():
        check_name(kind, str(name), defaults)
        if value is None and defaults[name] is not None:
            raise InputError(f"{kind} {name!r} needs a value")
    parser = _parser(schema)
    try:
        parsed = parser.instantiate(parser.parse_object(dict(values)))
    except jsonargparse.ArgumentError as error:
        raise InputError(str(error).replace("Parser key", kind)) from None
    return schema(**{name: parsed[name] for name in defaults})


def nested_settings(kind: str) -> Callable[[type[Settings]], type[Settings]]:
    """Decorator for a dataclass that is a field of other settings. Every such class needs it.

    jsonargparse would take text or a `class_path` in its place for the name of a class, and import that module.
    """

    def register(schema: type[Settings]) -> type[Settings]:
        register_type(schema, dataclasses.asdict, lambda values: build_settings(schema, values, kind))
        return schema

    return register
