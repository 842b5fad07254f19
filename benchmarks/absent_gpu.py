"""Stand-ins for a GPU that is not there: tensors without values, and a Triton driver that compiles but never runs."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from fgvc_fast.ops import _registration
from fgvc_fast.ops._layout import is_channels_last

SHARED_MEMORY = 101376  # bytes: the least that a block gets on any card from sm_80 on

Launch = dict[str, Any]


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class _LikeCuda(TorchDispatchMode):
    """Refuses host tensors, even scalars and indices that torch would copy over, and lays maps out as cuDNN does."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = function(*args, **(kwargs or {}))
        if any(tensor.is_cpu and tensor.numel() for tensor in _tensors((args, kwargs, out))):
            raise RuntimeError(f"{function} uses a tensor on the host")
        if function is torch.ops.aten.convolution.default and out.ndim == 4 and any(map(is_channels_last, args[:2])):
            return out.contiguous(memory_format=torch.channels_last)
        return out


@contextmanager
def on_fake_cuda(module: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Move `module` to fake CUDA tensors for good, and run the block under CUDA's autocast to `dtype`.

    Anything in the block that needs a value or a host tensor raises. Torch cannot run a backward pass on these tensors.
    """

    @cache  # shared parameters stay shared
    def fake(tensor: Tensor) -> Tensor:
        moved = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")
        return nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved

    with FakeTensorMode(), ExitStack() as stack:
        for layer in module.modules():
            for name, tensor in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
                setattr(layer, name, fake(tensor))
        # `torch.autocast` turns itself off where it finds no GPU.
        stack.callback(torch.set_autocast_dtype, "cuda", torch.get_autocast_dtype("cuda"))
        stack.callback(torch.set_autocast_enabled, "cuda", torch.is_autocast_enabled("cuda"))
        stack.callback(torch.clear_autocast_cache)
        torch.set_autocast_dtype("cuda", dtype)
        torch.set_autocast_enabled("cuda", dtype is not torch.float32)
        with _LikeCuda():
            yield


def resource_usage(path: str) -> dict[str, dict[str, int]]:
    """By architecture, or under "" for a single cubin, what the one kernel in a binary file needs."""
    listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    found = re.findall(r"(?:arch = (\w+).*?)?REG:(\d+) STACK:(\d+) SHARED:(\d+)", listing, re.DOTALL)
    names = ("registers", "spilled_bytes", "shared_bytes")
    return {architecture: dict(zip(names, map(int, values), strict=True)) for architecture, *values in found}


@cache
def _inspect(kernel: Any) -> Launch:
    ptx = kernel.asm["ptx"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        (usage,) = resource_usage(file.name).values()

    def widest(kind: str) -> int:
        found = re.findall(rf"\b{kind}\.global(?:\.[\w:]+)*?(?:\.v(\d))?\.[bfsu](\d+)\b", ptx)
        return max((int(lanes or 1) * int(bits) // 8 for lanes, bits in found), default=0)

    copies = [int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\.shared\.global[^,]*,[^,]*, (\w+)", ptx)]
    constants = {kernel.src.fn.arg_names[path[0]]: value for path, value in kernel.src.constants.items()}
    return usage | {
        "kernel": kernel.name,
        "constants": {name: value for name, value in constants.items() if name.isupper()},
        "binary": kernel.hash,
        "shared_bytes": kernel.metadata.shared,
        "load_bytes": max([widest("ld"), *copies]),
        "store_bytes": widest("st"),
        "tensor_cores": "mma" in ptx,
    }


def tensor_bytes(values: Any) -> int:
    """The memory behind the distinct tensors among `values`. An expanded one has less than its shape says."""
    return sum({t.data_ptr(): min(t.nbytes, t.untyped_storage().nbytes()) for t in _tensors(values)}.values())


def absent_driver(architecture: int, launcher: Any = lambda source, metadata: lambda *arguments: None) -> Any:
    """The part of Triton's driver that a launch needs in order to compile."""
    return SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps its kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        launcher_cls=launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": SHARED_MEMORY},
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda module: None,
        ),
    )


@contextmanager
def compiling_for(architecture: int) -> Iterator[list[Launch]]:
    """In the block, ops on CPU tensors compile their Triton kernels, compute nothing, and add to the list of launches.

    Triton keeps this driver for the rest of the process.
    """
    launches: list[Launch] = []
    run = triton.JITFunction.run

    def record(function: Any, *arguments: Any, grid: tuple[int, ...], **options: Any) -> None:
        launch = {"programs": torch.Size(grid).numel(), "bytes": tensor_bytes(arguments)}
        launches.append(launch | _inspect(run(function, *arguments, grid=grid, **options)))

    def library(*arguments: Any, out: Tensor) -> Tensor:
        launches.append({"kernel": "library", "bytes": tensor_bytes([arguments, out])})
        return out

    def launch(package: str, name: str, first: Tensor, arguments: tuple[Any, ...]) -> None:
        with mock.patch.multiple(torch, bmm=library, sum=library):
            _registration.gpu_kernel(package, name)(*arguments)

    triton.runtime.driver.set_active(absent_driver(architecture))
    with mock.patch.object(triton.JITFunction, "run", record), mock.patch.object(_registration, "launch", launch):
        yield launches
