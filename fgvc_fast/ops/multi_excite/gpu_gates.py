"""The gates' two layers and their gradients. The second axis of each grid is the gate.

`hidden` is [P, B, R]; `sigmoids` and the gradients of logits, means and leftovers are [P, B, C].
"""

from typing import Any

import triton
import triton.language as tl

from fgvc_fast.ops._tiles import load_float, load_tile, multiply_add, not_below, split_index, store_tile

# The smallest tensor-core tile along images and hidden units gives these small products the most programs.
NARROW = tl.constexpr(16)
WIDE = tl.constexpr(64)  # along channels
SLICES = tl.constexpr(8)  # of a sum over the channels, one per warp
DEEP = tl.constexpr(128)  # channels per step of that sum


@triton.jit
def _place(first_gate: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    """This program's gate, its images, and its block of `SIZE` columns."""
    block, columns = split_index(tl.program_id(0), SIZE, BLOCK)
    return first_gate + tl.program_id(1).to(tl.int64), block * NARROW + tl.arange(0, NARROW), columns


@triton.jit
def _left(
    sigmoids: tl.tensor,
    gate: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    batch: tl.tensor,
    C: tl.constexpr,
    COMPLEMENTARY: tl.constexpr,
) -> Any:
    """What the earlier gates leave to this one."""
    left = tl.full((NARROW, c.shape[0]), 1, tl.float32)
    if COMPLEMENTARY:
        for earlier in range(gate):
            left *= 1 - load_tile(sigmoids + earlier * batch * C, b, c, batch, C)
    return left


@triton.jit
def _per_gate(
    stack: tl.tensor, gate: tl.tensor, b: tl.tensor, c: tl.tensor, batch: tl.tensor, P: tl.constexpr, C: tl.constexpr
) -> Any:
    """Pointers and mask of one gate's tile in a [B, P, C] tensor."""
    return stack + (b[:, None] * P + gate) * C + c[None, :], (b[:, None] < batch) & (c[None, :] < C)


@triton.jit
def _add_slices(a: tl.tensor, b: tl.tensor, slices: tl.tensor, PRECISION: tl.constexpr) -> Any:
    """a [NARROW, DEEP] @ b in slices. One tile this small would be a single long chain of dependent products."""
    a = tl.permute(tl.reshape(a, (NARROW, SLICES, DEEP // SLICES)), (1, 0, 2))
    return multiply_add(a, tl.reshape(b, (SLICES, DEEP // SLICES, NARROW)), slices, PRECISION)


@triton.jit(do_not_specialize=["batch", "first_gate"])
def first_layer(
    mean: tl.tensor, sigmoids: tl.tensor, w1: tl.tensor, b1: tl.tensor, hidden: tl.tensor,
    batch: tl.tensor, first_gate: tl.tensor,
    P: tl.constexpr, R: tl.constexpr, C: tl.constexpr, COMPLEMENTARY: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    gate, b, r = _place(first_gate, R, NARROW)
    slices = tl.zeros((SLICES, NARROW, NARROW), tl.float32)
    for start in range(0, C, DEEP):
        c = start + tl.arange(0, DEEP)
        seen = _left(sigmoids, gate, b, c, batch, C, COMPLEMENTARY) * load_tile(mean, b, c, batch, C)
        slices = _add_slices(seen, tl.trans(load_tile(w1 + gate * R * C, r, c, R, C)), slices, PRECISION)
    total = tl.sum(slices, 0) + load_float(b1 + gate * R + r, r < R)[None, :]
    store_tile(hidden + gate * batch * R, b, r, batch, R, not_below(total, 0.0))


@triton.jit(do_not_specialize=["batch", "first_gate"])
def second_layer(
    hidden: tl.tensor, w2: tl.tensor, b2: tl.tensor, pooled: tl.tensor, sigmoids: tl.tensor, out: tl.tensor,
    batch: tl.tensor, first_gate: tl.tensor,
    P: tl.constexpr, R: tl.constexpr, C: tl.constexpr, COMPLEMENTARY: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    gate, b, c = _place(first_gate, C, WIDE)
    total = tl.zeros((NARROW, WIDE), tl.float32)
    for start in range(0, R, NARROW):
        r = start + tl.arange(0, NARROW)
        weights = tl.trans(load_tile(w2 + gate * C * R, c, r, C, R))
        total = multiply_add(load_tile(hidden + gate * batch * R, b, r, batch, R), weights, total, PRECISION)
    sigmoid = tl.sigmoid(total + load_float(b2 + gate * C + c, c < C)[None, :])
    store_tile(sigmoids + gate * batch * C, b, c, batch, C, sigmoid)
    if pooled is not None:
        effect = _left(sigmoids, gate, b, c, batch, C, COMPLEMENTARY) * sigmoid
        pointers, mask = _per_gate(out, gate, b, c, batch, P, C)
        tl.store(pointers, effect * load_tile(pooled, b, c, batch, C), mask=mask)


@triton.jit
def _through_sigmoid(
    upstream: tl.tensor, pooled: tl.tensor, sigmoids: tl.tensor, grad_left: tl.tensor, left: tl.tensor,
    gate: tl.tensor, b: tl.tensor, c: tl.tensor,
    batch: tl.tensor, P: tl.constexpr, C: tl.constexpr, COMPLEMENTARY: tl.constexpr,
) -> Any:  # fmt: skip
    """The gradients of a gate's logits and of what it was left, but for the part that passes through its input.

    `upstream` is the gradient of the gate's effect, left ⊙ sigmoid, or of that times `pooled`.
    """
    pointers, mask = _per_gate(upstream, gate, b, c, batch, P, C)
    of_effect = load_float(pointers, mask)
    if pooled is not None:
        of_effect *= load_tile(pooled, b, c, batch, C)
    of_leftover = tl.zeros_like(left)
    if COMPLEMENTARY:
        of_leftover = load_tile(grad_left + (gate + 1) * batch * C, b, c, tl.where(gate + 1 < P, batch, 0), C)
    sigmoid = load_tile(sigmoids + gate * batch * C, b, c, batch, C)
    taken = (of_effect - of_leftover) * sigmoid
    return taken * left * (1 - sigmoid), taken + of_leftover


@triton.jit(do_not_specialize=["batch", "first_gate"])
def second_layer_backward(
    upstream: tl.tensor, pooled: tl.tensor, sigmoids: tl.tensor, grad_left: tl.tensor,
    w2: tl.tensor, hidden: tl.tensor, grad_hidden: tl.tensor, batch: tl.tensor, first_gate: tl.tensor,
    P: tl.constexpr, R: tl.constexpr, C: tl.constexpr, COMPLEMENTARY: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    gate, b, r = _place(first_gate, R, NARROW)
    slices = tl.zeros((SLICES, NARROW, NARROW), tl.float32)
    for start in range(0, C, DEEP):
        c = start + tl.arange(0, DEEP)
        left = _left(sigmoids, gate, b, c, batch, C, COMPLEMENTARY)
        of_logits, _ = _through_sigmoid(
            upstream, pooled, sigmoids, grad_left, left, gate, b, c, batch, P, C, COMPLEMENTARY
        )
        slices = _add_slices(of_logits, load_tile(w2 + gate * C * R, c, r, C, R), slices, PRECISION)
    inactive = load_tile(hidden + gate * batch * R, b, r, batch, R) <= 0
    store_tile(grad_hidden + gate * batch * R, b, r, batch, R, tl.where(inactive, 0.0, tl.sum(slices, 0)))


@triton.jit(do_not_specialize=["batch", "first_gate"])
def first_layer_backward(
    upstream: tl.tensor, pooled: tl.tensor, sigmoids: tl.tensor, grad_left: tl.tensor,
    w1: tl.tensor, mean: tl.tensor, grad_hidden: tl.tensor, grad_logits: tl.tensor, grad_mean: tl.tensor,
    batch: tl.tensor, first_gate: tl.tensor,
    P: tl.constexpr, R: tl.constexpr, C: tl.constexpr, COMPLEMENTARY: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    gate, b, c = _place(first_gate, C, WIDE)
    of_input = tl.zeros((NARROW, WIDE), tl.float32)
    for start in range(0, R, NARROW):
        r = start + tl.arange(0, NARROW)
        of_hidden = load_tile(grad_hidden + gate * batch * R, b, r, batch, R)
        of_input = multiply_add(of_hidden, load_tile(w1 + gate * R * C, r, c, R, C), of_input, PRECISION)
    left = _left(sigmoids, gate, b, c, batch, C, COMPLEMENTARY)
    of_logits, of_left = _through_sigmoid(
        upstream, pooled, sigmoids, grad_left, left, gate, b, c, batch, P, C, COMPLEMENTARY
    )
    slot = gate * batch * C
    store_tile(grad_logits + slot, b, c, batch, C, of_logits)
    store_tile(grad_mean + slot, b, c, batch, C, of_input * left)
    if COMPLEMENTARY:
        store_tile(grad_left + slot, b, c, batch, C, of_left + of_input * load_tile(mean, b, c, batch, C))


@triton.jit(do_not_specialize=["batch"])
def weights_backward(
    mean: tl.tensor, sigmoids: tl.tensor, hidden: tl.tensor, grad_hidden: tl.tensor, grad_logits: tl.tensor,
    grad_w1: tl.tensor, grad_b1: tl.tensor, grad_w2: tl.tensor, grad_b2: tl.tensor, batch: tl.tensor,
    P: tl.constexpr, R: tl.constexpr, C: tl.constexpr, COMPLEMENTARY: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    gate, r, c = _place(0, C, WIDE)
    of_w1, of_w2 = tl.zeros((NARROW, WIDE), tl.float32), tl.zeros((WIDE, NARROW), tl.float32)
    of_b1, of_b2 = tl.zeros((NARROW,), tl.float32), tl.zeros((WIDE,), tl.float32)
    for start in range(0, batch, NARROW):
        b = start + tl.arange(0, NARROW)
        seen = _left(sigmoids, gate, b, c, batch, C, COMPLEMENTARY) * load_tile(mean, b, c, batch, C)
        of_hidden = load_tile(grad_hidden + gate * batch * R, b, r, batch, R)
        of_logits = load_tile(grad_logits + gate * batch * C, b, c, batch, C)
        of_w1 = multiply_add(tl.trans(of_hidden), seen, of_w1, PRECISION)
        of_w2 = multiply_add(
            tl.trans(of_logits), load_tile(hidden + gate * batch * R, b, r, batch, R), of_w2, PRECISION
        )
        of_b1 += tl.sum(of_hidden, 0)
        of_b2 += tl.sum(of_logits, 0)
    store_tile(grad_w1 + gate * R * C, r, c, R, C, of_w1)
    store_tile(grad_w2 + gate * C * R, c, r, C, R, of_w2)
    tl.store(grad_b1 + gate * R + r, of_b1, mask=(r < R) & (tl.min(c, 0) == 0))
    tl.store(grad_b2 + gate * C + c, of_b2, mask=(c < C) & (tl.min(r, 0) == 0))
