"""Turns an op's kernels into `torch.library` custom ops."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.library import CustomOpDef

from fgvc_fast import _C
from fgvc_fast.ops._backend import declare_op

Context = Any  # autograd's context object, which takes arbitrary attributes


@cache
def gpu_kernel(package: str, name: str) -> Callable[..., None]:
    # Imported on first use, so that CPU users never load Triton.
    return getattr(import_module(f"{package}.gpu"), name)


def launch(package: str, name: str, first: Tensor, arguments: tuple[Any, ...]) -> None:
    if first.is_cpu:
        getattr(_C, name)(torch.get_num_threads(), *arguments)
    else:
        with torch.cuda.device(first.device):
            gpu_kernel(package, name)(*arguments)


def fused_op(toolkit: str = "Triton") -> Callable[[Callable[..., Any]], CustomOpDef]:
    """Define `fgvc_fast::<name>` from a typed function that only allocates the op's outputs.

    That function gives the schema and serves `torch.compile` as the fake. The outputs are filled by the function of
    the same name in the extension or in the op's `gpu` module, which takes the arguments followed by the outputs.
    """

    def define(allocate: Callable[..., Any]) -> CustomOpDef:
        package, name = allocate.__module__, allocate.__name__
        declare_op(package.rpartition(".")[2], toolkit)

        def run(*inputs: Any) -> Any:
            result = allocate(*inputs)
            outputs = result if isinstance(result, tuple) else (result,)
            launch(package, name, outputs[0], inputs + outputs)
            return result

        schema = torch.library.infer_schema(allocate, mutates_args=())
        op = torch.library.custom_op(f"fgvc_fast::{name}", run, mutates_args=(), schema=schema)
        op.register_fake(allocate)
        return op

    return define


def save_tensors(ctx: Context, *tensors: Tensor | None) -> None:
    ctx.formats = [None if tensor is None else (tensor.dtype, tensor.stride()) for tensor in tensors]
    ctx.save_for_backward(*tensors)


def saved_tensors(ctx: Context) -> list[Any]:
    """In the dtypes and strides that the kernels rely on, which a saved-tensor hook may have changed."""
    tensors = list(ctx.saved_tensors)
    for index, tensor in enumerate(tensors):
        if tensor is not None and (tensor.dtype, tensor.stride()) != ctx.formats[index]:
            dtype, strides = ctx.formats[index]
            tensors[index] = tensor.new_empty_strided(tensor.shape, strides, dtype=dtype).copy_(tensor)
    return tensors


def differentiate(op: CustomOpDef, save: Callable[..., None], backward: Callable[..., Any], results: int = 1) -> None:
    """Give `op` a gradient. Its outputs after the first `results` are state for the backward kernel, and have none.

    `backward` takes the context and the gradients of the results, of which at least one is defined.
    """

    def setup_context(ctx: Context, inputs: tuple[Any, ...], output: Any) -> None:
        if isinstance(output, tuple):
            ctx.mark_non_differentiable(*output[results:])
        ctx.set_materialize_grads(False)
        save(ctx, inputs, output)

    def backward_if_defined(ctx: Context, *grads: Tensor | None) -> Any:
        for grad in grads[:results]:
            if grad is not None:
                return backward(ctx, *grads[:results])
        return (None,) * len(ctx.needs_input_grad)

    op.register_autograd(backward_if_defined, setup_context=setup_context)


def empty_float(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def empty_gradients(x: Tensor, y: Tensor | None, needs_x: bool, needs_y: bool) -> tuple[Tensor, Tensor]:
    """An op cannot return None, so a gradient that is not needed has no elements."""
    grad_x = torch.empty_like(x) if needs_x else x.new_empty(0)
    return grad_x, torch.empty_like(y) if needs_y and y is not None else x.new_empty(0)
