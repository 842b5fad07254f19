"""Runs the PTX that Triton compiles for a GPU on NumPy arrays, one element for each thread.

Unlike Triton's interpreter, this sees what the compiler made: its layouts, vector accesses, shuffles and tensor-core
operands. It refuses accesses that are out of bounds or misaligned, and threads that race for global memory. It knows
only the instructions that these kernels need, does every asynchronous one at once, and rounds approximate ones exactly.
"""

import functools

import numpy as np
import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.runtime.cache import get_cache_manager

from benchmarks.absent_gpu import absent_driver

from .machine import run


def _passed(kinds, values):
    """The arguments that reach the kernel, as Triton's launcher flattens them."""
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _passed(kind, value)
        elif kind != "constexpr":
            yield value.data_ptr() if kind[0] == "*" else np.float32(value).view(np.uint32) if kind == "fp32" else value


def _launcher(source, metadata):
    with open(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx")) as file:
        code = file.read()

    def launch(*arguments):
        grid, values = arguments[:3], arguments[9:]
        tensors = [leaf for leaf in tree_leaves(values) if torch.is_tensor(leaf)]
        run(
            code, grid, 32 * metadata.num_warps, metadata.shared, [*_passed(source.signature.values(), values)], tensors
        )

    return launch


@functools.cache
def install(architecture):
    """From now on, Triton compiles for this architecture and runs the result here, on CPU tensors."""
    triton.runtime.driver.set_active(absent_driver(architecture, _launcher))
