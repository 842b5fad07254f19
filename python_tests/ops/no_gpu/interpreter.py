"""Makes Triton's interpreter as strict as a GPU. It uses private hooks, which differ little from 3.6 to 3.8.

Unpatched, it truncates to bfloat16, computes garbage from bfloat16 operands, and lets accesses run out of bounds.
"""

import functools

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
extents = []  # the address range of each tensor that the running kernel was given


def _wraps(owner, name):
    def install(replacement):
        setattr(owner, name, functools.partialmethod(replacement, getattr(owner, name)))

    return install


def _is_bfloat16(handle):
    return handle.dtype.scalar == tl.bfloat16


def _widened(handle):
    return (
        Handle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if _is_bfloat16(handle) else handle
    )


def _tensors(values):
    for value in values:
        if isinstance(value, tuple):
            yield from _tensors(value)
        elif torch.is_tensor(value) and value.numel():
            yield value


def _check_bounds(pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size and not any(start <= addresses.min() and addresses.max() < end for start, end in extents):
        raise IndexError("access out of bounds")


@functools.cache
def patch():
    @_wraps(Builder, "cast_impl")
    def _(self, original, source, dtype):
        if dtype.scalar == tl.bfloat16:
            return Handle(torch.tensor(_widened(source).data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        return original(self, _widened(source), dtype)

    @_wraps(Builder, "create_dot")
    def _(self, original, a, b, *rest):
        return original(self, _widened(a), _widened(b), *rest)

    @_wraps(Builder, "binary_op")
    def _(self, original, a, b, op):
        assert not _is_bfloat16(a), "widen bfloat16 before computing with it"
        return original(self, a, b, op)

    @_wraps(Builder, "create_masked_load")
    def _(self, original, pointers, mask, other, *rest):
        assert other is not None or mask.data.all(), "a masked load without `other` is undefined on a GPU"
        _check_bounds(pointers, mask)
        return original(self, pointers, mask, other, *rest)

    @_wraps(Builder, "create_masked_store")
    def _(self, original, pointers, value, mask, *rest):
        _check_bounds(pointers, mask)
        return original(self, pointers, value, mask, *rest)

    @_wraps(interpreter.GridExecutor, "_init_args_hst")
    def _(self, original, arguments, keywords):
        arguments, keywords = original(self, arguments, keywords)
        extents.clear()
        for tensor in _tensors([*arguments, *keywords.values()]):
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            extents.append((tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()))
        return arguments, keywords

    # Triton 3.6 calls int() on a one-element array, which current NumPy refuses, so run-time loop bounds fail.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_tensor_and_index
