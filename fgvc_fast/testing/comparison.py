"""How far a call's values and gradients are from the float64 reference's, and how far they may be."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fgvc_fast import ops

Call = Callable[..., Any]


class Difference(NamedTuple):
    """Of one result: the norm of its error as a share of its own norm, and the most that rounding explains."""

    error: float
    limit: float

    @property
    def is_rounding(self) -> bool:
        return self.error <= self.limit  # and so not for NaN


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def run(call: Call, arguments: Sequence[Any], upstream: Callable[[Tensor], Tensor] = lambda grad: grad) -> list[Tensor]:
    """The outputs, then the gradient of every floating-point argument for a seeded upstream gradient."""
    arguments = tree_map_only(Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), arguments)
    outputs = tree_leaves(call(*arguments))
    if not outputs[0].requires_grad:
        return outputs
    generator = torch.Generator().manual_seed(1)
    # Exact in every dtype.
    grads = [upstream((torch.randint(1, 64, out.shape, generator=generator) / 16 - 2.03125).to(out)) for out in outputs]
    inputs = [leaf for leaf in tree_leaves(arguments) if is_float(leaf)]
    return [*(out.detach() for out in outputs), *torch.autograd.grad(outputs, inputs, grads)]


def _relative_error(actual: Tensor, exact: Tensor) -> float:
    # A loss is a difference of terms near 1, so one that is exactly 0 still carries their rounding error.
    scale = max(exact.double().norm().item(), 0.1 if exact.ndim == 0 else 1e-3)
    return (actual.double() - exact).norm().item() / scale


def differences(call: Call, arguments: Sequence[Any], actual: Sequence[Tensor]) -> list[Difference]:
    """For each of `run`'s results. The limit is 1e-5, or four times what the reference loses in the same dtypes.

    Integers must be equal.
    """
    with ops.use_backend("reference"):
        exact = run(call, tree_map_only(Tensor, lambda t: t.double() if is_float(t) else t, arguments))
        rounded = run(call, arguments)
    found = []
    for ours, truth, theirs in zip(actual, exact, rounded, strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise AssertionError(f"expected {theirs.dtype} {list(theirs.shape)}, got {ours.dtype} {list(ours.shape)}")
        limit = max(4 * _relative_error(theirs, truth), 1e-5) if is_float(truth) else 0
        found.append(Difference(_relative_error(ours, truth), limit))
    return found


def assert_matches_reference(call: Call, arguments: Sequence[Any], actual: Sequence[Tensor] | None = None) -> None:
    for index, difference in enumerate(
        differences(call, arguments, run(call, arguments) if actual is None else actual)
    ):
        if not difference.is_rounding:
            raise AssertionError(f"result {index}: {difference}")
