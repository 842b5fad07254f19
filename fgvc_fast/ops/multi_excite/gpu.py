"""Launches the passes over the maps, and between them the gates' small matrix products."""

from typing import Any

import torch
from torch import Tensor

from fgvc_fast.ops._tiles import ALL_REGISTERS, cdiv, dot_precision, map_tiling
from fgvc_fast.ops.multi_excite import gpu_gates, gpu_maps

SLICED = {"num_warps": gpu_gates.SLICES.value, **ALL_REGISTERS}


def _stages(gates: int, complementary: bool) -> list[tuple[int, int]]:
    """(first gate, number of gates) for each group that can run together."""
    return [(gate, 1) for gate in range(gates)] if complementary else [(0, gates)]


def _gate_constants(w1: Tensor, complementary: bool) -> dict[str, Any]:
    gates, width, channels = w1.shape
    return {"P": gates, "R": width, "C": channels, "COMPLEMENTARY": complementary, "PRECISION": dot_precision()}


def _gate_tiles(batch: int, w1: Tensor) -> tuple[int, int, int]:
    """How many blocks cover the batch, the hidden units and the channels."""
    _, width, channels = w1.shape
    return (
        cdiv(batch, gpu_gates.NARROW.value),
        cdiv(width, gpu_gates.NARROW.value),
        cdiv(channels, gpu_gates.WIDE.value),
    )


def multi_excite_forward(
    x: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    complementary: bool,
    pool: str,
    out: Tensor,
    mean: Tensor,
    peak: Tensor,
    peak_position: Tensor,
    hidden: Tensor,
    sigmoids: Tensor,
) -> None:
    batch, gates = x.shape[0], w1.shape[0]
    tiling, constants = map_tiling(x), _gate_constants(w1, complementary)
    images, units, channels = _gate_tiles(batch, w1)
    pooled = {"avg": mean, "max": peak, "none": None}[pool]

    gpu_maps.squeeze[tiling.reducing](x, mean, peak, peak_position, pool == "max", **tiling.constants)
    for first, count in _stages(gates, complementary):
        gpu_gates.first_layer[images * units, count](
            mean, sigmoids, w1, b1, hidden, batch, first, **constants, **SLICED
        )
        gpu_gates.second_layer[images * channels, count](
            hidden, w2, b2, pooled, sigmoids, None if pooled is None else out, batch, first, **constants
        )
    if pool == "none":
        gpu_maps.scale[tiling.sweeping](
            x, sigmoids, out, batch, *out.stride()[:2], gates, complementary, **tiling.constants
        )


def multi_excite_backward(
    grad: Tensor,
    x: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    mean: Tensor,
    peak: Tensor,
    peak_position: Tensor,
    hidden: Tensor,
    sigmoids: Tensor,
    complementary: bool,
    pool: str,
    grad_x: Tensor,
    *grad_weights: Tensor,
) -> None:
    batch, gates = x.shape[0], w1.shape[0]
    tiling, constants = map_tiling(x), _gate_constants(w1, complementary)
    images, units, channels = _gate_tiles(batch, w1)
    grad_hidden = torch.empty_like(hidden)
    grad_logits, grad_left, grad_mean = (torch.empty_like(sigmoids) for _ in range(3))
    grad_effects = mean.new_empty(grad.shape[:3]) if pool == "none" else grad
    upstream = (grad_effects, {"avg": mean, "max": peak, "none": None}[pool], sigmoids, grad_left)

    if pool == "none":
        gpu_maps.correlate[(tiling.reducing[0] * gates,)](
            grad, x, grad_effects, *grad.stride()[:2], gates, **tiling.constants
        )
    for first, count in reversed(_stages(gates, complementary)):
        gpu_gates.second_layer_backward[images * units, count](
            *upstream, w2, hidden, grad_hidden, batch, first, **constants, **SLICED
        )
        gpu_gates.first_layer_backward[images * channels, count](
            *upstream, w1, mean, grad_hidden, grad_logits, grad_mean, batch, first, **constants
        )
    gpu_gates.weights_backward[units * channels, gates](
        mean, sigmoids, hidden, grad_hidden, grad_logits, *grad_weights, batch, **constants, **ALL_REGISTERS
    )
    gpu_maps.spread[tiling.sweeping](
        grad, sigmoids, grad_mean, peak_position, grad_x, batch, *grad.stride()[:2], gates, complementary, pool,
        **tiling.constants,
    )  # fmt: skip
