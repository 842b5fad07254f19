"""Which implementation of an op runs: the reference, the C++ kernel or the GPU kernel."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fgvc_fast.ops._checks import check_choice

try:
    from fgvc_fast import _C
except ImportError as error:
    error.add_note("fgvc_fast's extension did not load. In a source checkout, build it with `pip install -e .`.")
    raise

BACKENDS = ("auto", "reference", "cpu", "gpu")

_requested = check_choice("FGVC_FAST_BACKEND", os.environ.get("FGVC_FAST_BACKEND") or "auto", BACKENDS)
instruction_set = _C.instruction_set()  # a copy that `torch.compile` can read


def set_instruction_set(name: str) -> None:
    global instruction_set
    _C.set_instruction_set(instruction_set := check_choice("FGVC_FAST_CPU", name, tuple(_C.instruction_sets())))


set_instruction_set(os.environ.get("FGVC_FAST_CPU") or instruction_set)

# Why a GPU toolkit cannot be used, or "" if it can.
_missing = {
    "Triton": "" if find_spec("triton") else "Triton is not installed",
    "CUDA": "" if _C.cuda_version else "the extension was built without nvcc",
}
if torch.version.hip:
    _missing = dict.fromkeys(_missing, "the GPU kernels need an NVIDIA card")
_toolkits: dict[str, str] = {}


def declare_op(op: str, toolkit: str) -> None:
    _toolkits[op] = toolkit


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run every op in the block, on all threads, on one back end.

    ``"auto"`` takes the fused kernel for the tensor's device where there is one, and the reference elsewhere.
    ``"reference"`` is plain PyTorch. ``"cpu"`` and ``"gpu"`` insist on that kernel and raise where it cannot run.
    The variable ``FGVC_FAST_BACKEND`` sets the default.
    """
    global _requested
    previous, _requested = _requested, check_choice("backend", name, BACKENDS)
    try:
        yield
    finally:
        _requested = previous


def _is_too_old_for_triton(index: int | None) -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_properties(index).major < 8


def _obstacle(op: str, device_type: str, index: int | None = None) -> str:
    """Why no kernel of `op` may run on this device, or "" if one may."""
    if device_type == "cpu" and _requested in ("auto", "cpu"):
        return ""
    if device_type == "cuda" and _requested in ("auto", "gpu"):
        if _toolkits[op] == "Triton" and _is_too_old_for_triton(index):
            return "Triton needs compute capability 8.0"
        return _missing[_toolkits[op]]
    return "requested" if _requested == "reference" else f"no such kernel for {device_type} tensors"


def is_transformed() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def takes_reference(op: str, first: Tensor, *others: Tensor) -> bool:
    """Whether this call runs the reference. float64, empty inputs and function transforms always do."""
    if obstacle := _obstacle(op, "cpu") if first.is_cpu else _obstacle(op, first.device.type, first.device.index):
        if _requested in ("cpu", "gpu"):
            raise RuntimeError(f"the {_requested!r} back end cannot run {op}: {obstacle}")
        return True
    if is_transformed():
        return True  # a custom op would silently drop the tangents
    for tensor in (first, *others):  # noqa: SIM110 (a generator costs more than a small kernel)
        if tensor.dtype is torch.float64 or tensor.numel() == 0:
            return True
    return False


def is_exported(x: object) -> bool:
    """Whether a graph is being recorded to run elsewhere. Layers that stand in for torch's then keep to its ops."""
    # Not `is_exporting()`, which torch 2.11 also takes to be true under `torch.compile`.
    return not isinstance(x, Tensor) or torch.compiler._is_exporting_flag or torch.jit.is_tracing()


def describe_backends() -> dict[str, dict[str, str]]:
    """For each op, what runs on ``"cpu"`` and on ``"cuda"`` tensors."""

    def describe(op: str, device_type: str, kernel: str) -> str:
        if obstacle := _obstacle(op, device_type):
            return f"{'error' if _requested in ('cpu', 'gpu') else 'reference'} ({obstacle})"
        return kernel

    return {
        op: {"cpu": describe(op, "cpu", f"C++ ({_C.instruction_set()})"), "cuda": describe(op, "cuda", toolkit)}
        for op, toolkit in _toolkits.items()
    }


def build_info() -> dict[str, str]:
    """How the extension was built, and the instruction set that it chose."""
    return {
        "instruction set": _C.instruction_set(),
        "available instruction sets": ", ".join(_C.instruction_sets()),
        "OpenMP": "yes" if _C.has_openmp else "no (kernels use one thread)",
        "CUDA kernels": f"nvcc {_C.cuda_version}" if _C.cuda_version else "not built (nvcc was not found)",
    }
