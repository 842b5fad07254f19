"""The `fgvc-fast` command. torch loads only once a subcommand runs."""

import ctypes
import dataclasses
import logging
import platform
import sys
from collections.abc import Sequence
from typing import Any

import jsonargparse

from fgvc_fast import __version__
from fgvc_fast.config import TrainConfig
from fgvc_fast.validation import InputError

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Stop glibc returning large tensors to the system at every step, only to fault them in again.

    This changes the whole process, so only a program may call it, never an import.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def _train(settings: dict[str, Any]) -> None:
    from torch import OutOfMemoryError

    from fgvc_fast.engine import train

    keep_freed_memory()
    try:
        result = train(**settings)
    except OutOfMemoryError:
        raise MemoryError("the device is out of memory; lower batch_size or image_size") from None
    for split, scores in result.scores.items():
        for procedure, score in scores.items():
            name = split if len(scores) == 1 else f"{split}, {procedure}"
            print(f"{name}: top-1 {score.top1:.1f}%, top-5 {score.top5:.1f}% of {score.images} images")
    print(f"saved {result.checkpoint} after {result.seconds:.0f} s")


def _info() -> None:
    from fgvc_fast import models, ops
    from fgvc_fast.engine.run import versions
    from fgvc_fast.engine.runtime import Runtime

    def options(name: str) -> dict[str, Any]:
        model = models.model_class(name)
        return {"backbone": model.default_backbone, **dataclasses.asdict(model.options_type())}

    sections: dict[str, dict[str, Any]] = {
        "Versions": versions(),
        "Build": ops.build_info(),
        "Training defaults": Runtime.choose(TrainConfig()).describe(),
        "Back ends": ops.describe_backends(),
        "Models and their options": {name: options(name) for name in models.list_models()},
    }
    for title, rows in sections.items():
        print(title)
        for name, value in rows.items():
            text = ", ".join(f"{key}={item}" for key, item in value.items()) if isinstance(value, dict) else value
            print(f"  {name:<27} {text}")


def _parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    # No --print_config: it would show the settings before the recipe has completed them.
    train = jsonargparse.ArgumentParser(
        description="Train a model, save it and score it.", print_config=None, exit_on_error=False
    )
    train.add_argument("--config", action="config", help="A YAML file of settings. Later arguments override it.")
    train.add_class_arguments(TrainConfig)
    info = jsonargparse.ArgumentParser(description="Show versions, each op's back end, and the models.")

    parser = jsonargparse.ArgumentParser(
        prog="fgvc-fast", description="Train fine-grained image classifiers.", version=__version__, exit_on_error=False
    )
    commands = parser.add_subcommands(dest="command")
    for name, command in (("train", train), ("info", info)):
        commands.add_subcommand(name, command, help=command.description)
    try:
        # Without defaults, so that the recipe can tell what the user chose from what it may fill in.
        return parser.parse_args(arguments, defaults=False).as_dict()
    except UnicodeDecodeError as error:
        raise InputError(f"the --config file is not {error.encoding} text") from None


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status: 0, 1 for a failed run, 2 for bad input, 130 for Ctrl-C."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fgvc_fast").setLevel(logging.INFO)
    try:
        parsed = _parse(arguments)
        if parsed["command"] == "train":
            _train({name: value for name, value in parsed.get("train", {}).items() if name != "config"})
        else:
            _info()
    except (InputError, jsonargparse.ArgumentError, FloatingPointError, MemoryError, OSError) as error:
        print(f"error: {InputError(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError | jsonargparse.ArgumentError) else 1
    except KeyboardInterrupt:
        return 130
    return 0
