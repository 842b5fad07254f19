"""One launch per layer and one to start, in O(T) memory.

A program owns a block of one head's tokens. As keys, they collect the vector's mass through this layer. As queries,
they then find their softmax normalisers in the layer below, which the next launch needs for all tokens.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fgvc_fast.ops._tiles import cdiv, dot_precision, load_float, matrix_tile, multiply_add, power_of_two, split_index


def attention_rollout_forward(
    queries: list[Tensor], keys: list[Tensor], rows: list[int], residual: float, out: Tensor
) -> None:
    batch, heads, tokens, depth = queries[0].shape
    block_d = power_of_two(depth, low=16)
    block = power_of_two(8192 // (block_d * queries[0].element_size()), 16, 64)  # 8 KiB tiles fit any card
    layers = [((q, *q.stride()[:3]), (k, *k.stride()[:3])) for q, k in zip(queries, keys, strict=True)][::-1]
    # Launches alternate between two pairs of buffers, so that none overwrites what it reads.
    states = [(out, out.new_empty(out.shape)), (out.new_empty(out.shape), out.new_empty(out.shape))]
    for step in range(len(layers) + 1):
        remaining = len(layers) - step
        _step[(batch * heads * cdiv(tokens, block),)](
            *layers[max(step - 1, 0)], *layers[min(step, len(layers) - 1)], *states[1 - remaining % 2],
            *states[remaining % 2], residual, min(step, 2), remaining > 0, tuple(rows), min(rows), max(rows),
            heads, tokens, depth, 1.4426950408889634 * depth**-0.5, block, block_d, dot_precision(), num_stages=2,
        )  # fmt: skip


@triton.jit
def _load_tokens(
    view: tl.tuple,
    head: tl.tensor,
    t: tl.tensor,
    HEADS: tl.constexpr,
    T: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> Any:
    """[tokens t, d] from a view given as (pointer, batch stride, head stride, token stride)."""
    offsets, mask = matrix_tile(t, tl.arange(0, BLOCK_D), T, D, view[3], 1)
    return tl.load(view[0] + head // HEADS * view[1] + head % HEADS * view[2] + offsets, mask=mask, other=0)


@triton.jit
def _step(
    queries: tl.tuple, keys: tl.tuple, next_queries: tl.tuple, next_keys: tl.tuple,
    vector: tl.tensor, log_weights: tl.tensor,
    next_vector: tl.tensor, next_log_weights: tl.tensor, residual: float,
    STEP: tl.constexpr, HAS_NEXT: tl.constexpr, ROWS: tl.constexpr, FIRST_ROW: tl.constexpr, LAST_ROW: tl.constexpr,
    HEADS: tl.constexpr, T: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr, BLOCK: tl.constexpr,
    BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """`STEP` is 0 to start, 1 for the last layer, where only `ROWS` have mass, and 2 after. Logarithms are base 2."""
    head, own = split_index(tl.program_id(0), T, BLOCK)
    zeros = tl.zeros((BLOCK, BLOCK), tl.float32)
    mass = tl.zeros((BLOCK,), tl.float32)
    if STEP == 0:
        for index in tl.static_range(len(ROWS)):
            mass += tl.where(own == ROWS[index], 1.0 / len(ROWS), 0.0)
    else:
        own_keys = _load_tokens(keys, head, own, HEADS, T, D, BLOCK_D)
        received = zeros
        for start in range(FIRST_ROW if STEP == 1 else 0, LAST_ROW + 1 if STEP == 1 else T, BLOCK):
            t = start + tl.arange(0, BLOCK)
            scores = multiply_add(
                own_keys, tl.trans(_load_tokens(queries, head, t, HEADS, T, D, BLOCK_D)), zeros, PRECISION
            )
            log_weight = tl.load(log_weights + head * T + t, mask=t < T, other=float("-inf"))[None, :]
            sent = tl.exp2(scores * SCALE + log_weight)
            received += tl.where(log_weight == float("-inf"), 0.0, sent) if STEP == 1 else sent
        mass = (1 - residual) * tl.sum(received, 1) + residual * load_float(vector + head * T + own, own < T)
    tl.store(next_vector + head * T + own, mass, mask=own < T)

    if HAS_NEXT:
        own_queries = _load_tokens(next_queries, head, own, HEADS, T, D, BLOCK_D)
        peak, total = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
        for start in range(0, T, BLOCK):
            t = start + tl.arange(0, BLOCK)
            other_keys = tl.trans(_load_tokens(next_keys, head, t, HEADS, T, D, BLOCK_D))
            scores = tl.where(
                t[None, :] < T, multiply_add(own_queries, other_keys, zeros, PRECISION) * SCALE, float("-inf")
            )
            higher = tl.maximum(peak, tl.max(scores, 1))
            total, peak = total * tl.exp2(peak - higher) + tl.sum(tl.exp2(scores - higher[:, None]), 1), higher
        log_weight = tl.log2(mass / total) - peak
        if STEP == 0:
            log_weight = tl.where(mass == 0, float("-inf"), log_weight)
        tl.store(next_log_weights + head * T + own, log_weight, mask=own < T)
