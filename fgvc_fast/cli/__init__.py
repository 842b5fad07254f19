"""The `fgvc-fast` command.

Each public module here is a subcommand, described by its docstring. Its `run` takes the arguments and may return an
exit status. The arguments are those of `run`'s signature, unless the module declares them in `add_arguments`. These
modules import torch only inside `run`, which keeps `--help` instant.
"""

import logging
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import jsonargparse

from fgvc_fast import __version__
from fgvc_fast.allocator import keep_freed_memory
from fgvc_fast.validation import InputError


def _subcommands() -> dict[str, ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    return {name.replace("_", "-"): import_module(f"{__name__}.{name}") for name in names}


def _parse(arguments: Sequence[str] | None) -> tuple[ModuleType, dict[str, Any]]:
    parser = jsonargparse.ArgumentParser(
        prog="fgvc-fast", description="Train fine-grained image classifiers.", version=__version__, exit_on_error=False
    )
    commands, modules = parser.add_subcommands(dest="command"), _subcommands()
    for name, module in modules.items():
        # No --print_config: it would show the settings before the recipe has completed them.
        command = jsonargparse.ArgumentParser(description=module.__doc__, print_config=None, exit_on_error=False)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
        else:
            command.add_function_arguments(module.run, as_positional=True, as_group=False)
        commands.add_subcommand(name, command, help=module.__doc__)
    try:
        # Without defaults, so that the recipe can tell what the user chose from what it may fill in.
        parsed = parser.parse_args(arguments, defaults=False).as_dict()
    except UnicodeDecodeError as error:
        raise InputError(f"the --config file is not {error.encoding} text") from None
    return modules[parsed["command"]], parsed.get(parsed["command"], {})


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status: 0, 1 for a failed run, 2 for bad input, 130 for Ctrl-C."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fgvc_fast").setLevel(logging.INFO)
    try:
        subcommand, values = _parse(arguments)
        keep_freed_memory()
        return subcommand.run(**values) or 0
    except (InputError, jsonargparse.ArgumentError, FloatingPointError, MemoryError, OSError) as error:
        print(f"error: {InputError(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError | jsonargparse.ArgumentError) else 1
    except KeyboardInterrupt:
        return 130
