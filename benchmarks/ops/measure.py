"""Checks one workload's results, then times every side of it."""

import itertools
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.ops import machine
from benchmarks.ops.problems import PROBLEMS, Function, Placement, Problem
from benchmarks.ops.sweep import Workload
from fgvc_fast import ops

ROTATED_BYTES = 128 * 2**20  # inputs rotate through this much memory, so that a cache cannot hold them
MAX_ROTATION = 256  # except for the smallest
# Norm-wise error against the float32 reference. Gradients through a maximum move when rounding changes its winner.
TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 2e-2, torch.float16: 5e-3}


def _floats(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if leaf.is_floating_point()]


class Side:
    """One implementation, with input sets to rotate through."""

    def __init__(self, function: Function, input_sets: list[tuple[Any, ...]], differentiable: bool) -> None:
        self.function = function
        self.sets = itertools.cycle([(inputs, _floats(inputs)) for inputs in input_sets])
        self.upstream = None
        if differentiable:
            # The same values for every side, in the layout that its own outputs have.
            generator = torch.Generator().manual_seed(0)
            outputs = tree_leaves(function(*input_sets[0]))
            values = [torch.rand(out.shape, generator=generator).bfloat16() - 0.25 for out in outputs]
            self.upstream = [torch.empty_like(out).copy_(each) for out, each in zip(outputs, values, strict=True)]

    def forward(self) -> Any:
        return self.function(*next(self.sets)[0])

    def step(self) -> tuple[Any, tuple[Tensor, ...]]:
        inputs, leaves = next(self.sets)
        outputs = self.function(*inputs)
        return outputs, torch.autograd.grad(outputs, leaves, self.upstream) if self.upstream else ()


def _check(problem: Problem, inputs: tuple[Any, ...], functions: dict[str, Function], tolerance: float) -> None:
    """Ours must match the reference in values and gradients. The others, which share ties differently, in values."""
    wide = tree_map_only(Tensor, lambda t: t.detach().float().requires_grad_() if t.is_floating_point() else t, inputs)
    with ops.use_backend("reference"):
        expected = tree_leaves(Side(problem.ours, [wide], problem.differentiable).step())
    for name, function in functions.items():
        results = Side(function, [inputs], problem.differentiable).step()
        for actual, truth in zip(tree_leaves(results if name == "ours" else results[0]), expected, strict=False):
            error = ((actual.float() - truth.float()).norm() / truth.float().norm().clamp(min=1e-3)).item()
            limit = (tolerance if name == "ours" else 5 * tolerance) if truth.is_floating_point() else 0
            if not error <= limit:
                raise AssertionError(f"{name} differs from the reference by {error:.2g}")


def _floors(problem: Problem, side: Side, inputs: tuple[Any, ...], place: Placement) -> dict[str, float]:
    """Seconds for the bytes that must move at the copy rate, or the products at the matrix rate if that is longer."""
    read, written = (sum(t.nbytes for t in tree_leaves(each)) for each in (inputs, side.forward()))
    reread = read - (0 if problem.rereads_input else tree_leaves(inputs)[0].nbytes)
    work = {"forward": (read + written, problem.operations[0])}
    if problem.differentiable:
        work["step"] = (2 * (read + written) + reread, sum(problem.operations))
    rates = machine.copy_rate(place.device), machine.matrix_rate(place.device, place.dtype)
    return {mode: max(moved / rates[0], operations / rates[1]) for mode, (moved, operations) in work.items()}


def prepare(
    workload: Workload, device: str, with_baselines: bool = True
) -> tuple[Problem, Placement, tuple[Any, ...], dict[str, Function]]:
    """Build, compile and check every side."""
    torch.manual_seed(0)
    torch.compiler.reset()
    place = Placement(device, getattr(torch, workload.dtype), workload.channels_last)
    problem = PROBLEMS[workload.op](place, **workload.shape)
    functions = {"ours": problem.ours}
    if with_baselines:
        for name, expert in problem.experts.items():
            functions[f"eager/{name}"] = expert
            functions[f"compiled/{name}"] = torch.compile(expert, fullgraph=True, dynamic=False)
        functions |= {f"peer/{name}": peer for name, peer in problem.peers.items()}
    inputs = _new_inputs(problem)
    _check(problem, inputs, functions, TOLERANCE[place.dtype])
    return problem, place, inputs, functions


def _new_inputs(problem: Problem) -> tuple[Any, ...]:
    inputs = problem.inputs()
    for leaf in _floats(inputs):
        leaf.requires_grad_(problem.differentiable)
    return inputs


def measure(workload: Workload, device: str, with_baselines: bool = True) -> dict[str, Any]:
    """Quartiles in seconds by mode and side. "forward" is as in training; "step" adds the backward pass."""
    problem, place, inputs, functions = prepare(workload, device, with_baselines)
    copies = min(ROTATED_BYTES // sum(t.nbytes for t in tree_leaves(inputs)), MAX_ROTATION - 1)
    input_sets = [inputs, *(_new_inputs(problem) for _ in range(copies))]
    sides = {name: Side(function, input_sets, problem.differentiable) for name, function in functions.items()}

    record = asdict(workload) | {"floor": _floors(problem, sides["ours"], inputs, place)}
    for mode in record["floor"]:
        calls: dict[str, Callable[[], object]] = {name: getattr(side, mode) for name, side in sides.items()}
        record[mode] = machine.time_interleaved(calls, device)
        if device == "cuda":  # the peers wait for the host, which a graph cannot hold
            graphs = {n: machine.graph_replay(call, len(input_sets)) for n, call in calls.items() if "peer" not in n}
            replayed = machine.time_interleaved(graphs, device)
            record[f"{mode}_replayed"] = {n: [t / len(input_sets) for t in times] for n, times in replayed.items()}
    record["peak_bytes"] = {name: machine.peak_bytes(side.step, device) for name, side in sides.items()}
    return record
