"""The `fgvc-fast` command.

Each public module here is a subcommand, described by its docstring. Its `run` takes the arguments and may return an
exit status. The arguments are those of `run`'s signature, unless the module declares them in `add_arguments`. These
modules import torch only inside `run`, which keeps `--help` instant.
"""

import io
import logging
import os
import pkgutil
import re
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import jsonargparse

from fgvc_fast import __version__
from fgvc_fast.allocator import keep_freed_memory
from fgvc_fast.validation import InputError, check_name


def _subcommands() -> dict[str, ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    return {name.replace("_", "-"): import_module(f"{__name__}.{name}") for name in names}


def _suggest_name(error: jsonargparse.ArgumentError, command: str, options: dict[str, list[str]]) -> None:
    """If the parser met an unknown command or option, raise an error that names the nearest ones."""
    if found := re.search(r"argument command: invalid choice: '(.*?)'", str(error)):
        check_name("command", found[1], options)
    if command in options:
        if found := re.search(r"unrecognized arguments:.*? (--[^=\s]+)", str(error)):
            check_name("option", found[1], options[command])
        if found := re.search(r"does not accept option '(.*?)'", str(error)):  # in a --config file
            check_name("setting", found[1], [option.lstrip("-") for option in options[command]])


def _parse(arguments: Sequence[str]) -> tuple[ModuleType, dict[str, Any]]:
    new_parser = partial(jsonargparse.ArgumentParser, parser_mode="yaml", exit_on_error=False)
    parser = new_parser(prog="fgvc-fast", description="Train fine-grained image classifiers.", version=__version__)
    commands, modules = parser.add_subcommands(dest="command"), _subcommands()
    options = {}
    for name, module in modules.items():
        # No --print_config: it would show the settings before the recipe has completed them.
        command = new_parser(description=module.__doc__, print_config=None)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
        else:
            command.add_function_arguments(module.run, as_positional=True, as_group=False)
        commands.add_subcommand(name, command, help=module.__doc__)
        options[name] = [f"--{action.dest}" for action in command._actions if action.option_strings]
    try:
        # Without defaults, so that the recipe can tell what the user chose from what it may fill in.
        parsed = parser.parse_args(arguments, defaults=False).as_dict()
    except UnicodeDecodeError as error:
        raise InputError(f"the --config file is not {error.encoding} text") from None
    except jsonargparse.ArgumentError as error:
        _suggest_name(error, arguments[0] if arguments else "", options)
        raise InputError(str(error).replace("Parser key", "setting")) from None
    return modules[parsed["command"]], parsed.get(parsed["command"], {})


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status: 0, 1 for a failed run, 2 for bad input, 130 for Ctrl-C."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fgvc_fast").setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale cannot spell
    try:
        subcommand, values = _parse(sys.argv[1:] if arguments is None else arguments)
        keep_freed_memory()
        return subcommand.run(**values) or 0
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        return 141
    except (InputError, FloatingPointError, MemoryError, OSError) as error:
        print(f"error: {InputError(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
