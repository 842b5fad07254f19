"""Show versions, each op's back end, and the models; or check the ops on this machine."""

import dataclasses
import platform
import time
import traceback
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import jsonargparse

from fgvc_fast.config import TrainConfig

if TYPE_CHECKING:
    import torch

    from fgvc_fast.engine.runtime import Runtime


def add_arguments(parser: jsonargparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="Compare every op's values and gradients to a reference.")
    parser.add_argument("--device", type=str, help="Such as cpu or cuda:1. Without it, a GPU if there is one.")


def _show(title: str, rows: dict[str, Any]) -> None:
    print(title)
    for name, value in rows.items():
        text = ", ".join(f"{key}={item}" for key, item in value.items()) if isinstance(value, dict) else value
        print(f"  {name:<27} {text}")


def _describe_gpu(device: "torch.device") -> dict[str, Any]:
    import torch
    from torch.utils import collect_env

    card = torch.cuda.get_device_properties(device)
    return {
        "compute capability": f"{card.major}.{card.minor}",
        "memory": f"{card.total_memory / 2**30:.0f} GiB",
        "driver": collect_env.get_nvidia_driver_version(collect_env.run),
        "torch's CUDA": torch.version.cuda,
        "triton": import_module("triton").__version__ if find_spec("triton") else "not installed",
    }


def _check_ops(runtime: "Runtime") -> int:
    """Print a row for each call, and return how many failed."""
    from fgvc_fast.testing.device_check import trials

    print(f"Check on {runtime.device}: the worst relative error of values and gradients, and its limit")
    start, planned, failures, tracebacks = time.monotonic(), list(trials(runtime.dtype)), 0, []
    for trial in planned:
        # Before the call, so that a crash or a hang names it.
        print(f"  {trial.case.op:<27} {str(trial.dtype).removeprefix('torch.'):<9}", end=" ", flush=True)
        try:
            found = trial.outcome(runtime.device)
        except Exception as error:  # compilers and drivers raise many unrelated kinds
            passed, verdict = False, f"{type(error).__name__}: {error}".splitlines()[0]
            tracebacks.append(traceback.format_exc())
        else:
            worst = max(found, key=lambda each: (not each.is_rounding, each.error / (each.limit or 1)))
            passed, verdict = worst.is_rounding, f"{worst.error:.1e}  {worst.limit:.1e}"
            if not passed:
                verdict += f"  in result {found.index(worst) + 1} of {len(found)} of {trial.case}"
        failures += not passed
        print("ok    " if passed else "FAILED", verdict)
    if tracebacks:  # after a fault on a GPU, every later call fails too
        print(f"The first error\n{tracebacks[0]}")
    seconds = time.monotonic() - start
    print(f"{len(planned) - failures} of {len(planned)} calls agree with the reference, in {seconds:.1f} s")
    return failures


def run(check: bool = False, device: str | None = None) -> int:
    from fgvc_fast import models, ops
    from fgvc_fast.engine.environment import versions
    from fgvc_fast.engine.runtime import Runtime

    def options(name: str) -> dict[str, Any]:
        model = models.model_class(name)
        return {"backbone": model.default_backbone, **dataclasses.asdict(model.options_type())}

    runtime = Runtime.choose(TrainConfig(device=device))
    with runtime.activate():
        _show("Versions", versions() | {"system": platform.platform()})
        _show("Build", ops.build_info())
        if runtime.device.type == "cuda":
            _show("GPU", _describe_gpu(runtime.device))
        _show("Training defaults", runtime.describe())
        _show("Back ends", ops.describe_backends())
        if check:
            return 1 if _check_ops(runtime) else 0
    _show("Models and their options", {name: options(name) for name in models.list_models()})
    return 0
