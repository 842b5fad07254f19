"""Turns an op's kernels into `torch.library` custom ops."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from fgvc_fast import _C
from fgvc_fast.ops._backend import declare_op

Context = Any  # autograd's context object, which takes arbitrary attributes

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_PLAIN_VALUES = (type(None), bool, int, float, str)
_USUAL_KEYS = sum(
    torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)).raw_repr()
    for key in ("BackendSelect", "ADInplaceOrView")
)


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


def _is_plain_call(inputs: tuple[Any, ...]) -> bool:
    """Whether only ordinary tensors take part, and no compiler, tracer, mode or profiler is watching."""
    if torch.compiler.is_compiling() or torch.autograd._profiler_enabled() or torch._C._has_torch_function(inputs):
        return False
    if torch._C._dispatch_tls_local_include_set().raw_repr() & ~_USUAL_KEYS:
        return False
    for each in inputs:
        if isinstance(each, Tensor):
            if type(each) not in PLAIN_TYPES or each._is_zerotensor() or each.is_neg():
                return False
        elif type(each) not in _PLAIN_VALUES:  # a list of tensors, or a NumPy number that the schema must convert
            return False
    return True


class FusedOp:
    """The custom op `fgvc_fast::<name>`. Plain calls skip the dispatcher, which costs more than a small kernel."""

    def __init__(self, allocate: Callable[..., Any]) -> None:
        self.allocate = allocate
        schema = torch.library.infer_schema(allocate, mutates_args=())
        name = f"fgvc_fast::{allocate.__name__}"
        self.registered = torch.library.custom_op(name, self.run, mutates_args=(), schema=schema)
        self.registered.register_fake(allocate)
        self.run_with_gradient: Callable[..., Any] = self.registered  # whose backward raises, until `differentiate`

    def run(self, *inputs: Any) -> Any:
        result = self.allocate(*inputs)
        outputs = result if isinstance(result, tuple) else (result,)
        launch(self.allocate.__module__, self.allocate.__name__, outputs[0], inputs + outputs)
        return result

    def __call__(self, *inputs: Any) -> Any:
        if not _is_plain_call(inputs):
            return self.registered(*inputs)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
            return self.run_with_gradient(*inputs)
        return self.run(*inputs)


def fused_op(toolkit: str | None = "Triton") -> Callable[[Callable[..., Any]], FusedOp]:
    """Define an op from a typed function that only allocates its outputs. Without a GPU `toolkit`, it is for the CPU.

    That function gives the schema and serves `torch.compile` as the fake. The outputs are filled by the function of
    the same name in the extension or in the op's `gpu` module, which takes the arguments followed by the outputs.
    """

    def define(allocate: Callable[..., Any]) -> FusedOp:
        if toolkit:
            declare_op(allocate.__module__.rpartition(".")[2], toolkit)
        return FusedOp(allocate)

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


def _with_memory(grad: Tensor | None) -> Tensor | None:
    """Some of torch's derivatives are zeros without memory, which claim strides that they do not have."""
    if grad is not None and grad._is_zerotensor():
        return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    return grad


def differentiate(op: FusedOp, save: Callable[..., None], backward: Callable[..., Any], results: int = 1) -> None:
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
                return backward(ctx, *map(_with_memory, grads[:results]))
        return (None,) * len(ctx.needs_input_grad)

    def forward(ctx: Context, *inputs: Any) -> Any:
        output = op.run(*inputs)
        setup_context(ctx, inputs, output)
        return output

    op.registered.register_autograd(backward_if_defined, setup_context=setup_context)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward_if_defined)}
    function: Any = type(op.allocate.__name__, (torch.autograd.Function,), methods)
    op.run_with_gradient = function.apply


def empty_float(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def empty_gradients(x: Tensor, y: Tensor | None, needs_x: bool, needs_y: bool) -> tuple[Tensor, Tensor]:
    """An op cannot return None, so a gradient that is not needed has no elements."""
    grad_x = torch.empty_like(x) if needs_x else x.new_empty(0)
    return grad_x, torch.empty_like(y) if needs_y and y is not None else x.new_empty(0)
