"""One squeeze, several excitations: SE, OSME and CSE."""

from typing import Any, Literal

import torch
from torch import Tensor

from fgvc_fast.ops._backend import takes_reference
from fgvc_fast.ops._checks import check_choice, check_maps, check_tensor
from fgvc_fast.ops._layout import dense, dense_stack, empty_stack, is_channels_last
from fgvc_fast.ops._registration import Context, differentiate, empty_float, fused_op, save_tensors, saved_tensors
from fgvc_fast.ops.multi_excite import reference


def multi_excite(
    x: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    *,
    complementary: bool = False,
    pool: Literal["avg", "max"] | None = None,
) -> Tensor:
    """Scale the channels of `x` by P gates computed from one spatial mean z: mᵖ = σ(W₂ᵖ ReLU(W₁ᵖz + b₁ᵖ) + b₂ᵖ).

    Args:
        x: [B, C, H, W].
        w1, b1, w2, b2: [P, R, C], [P, R], [P, C, R] and [P, C]. P=1 is SE and P=2 is OSME.
        complementary: gate p sees and scales only what the earlier ones left, Π(1 − m) ⊙ x. P=2 is CSE.
        pool: return each gated map's mean or maximum without building it. Of tied maxima, the first gets the gradient.

    Returns:
        [B, P, C, H, W], or [B, P, C] with `pool`, in the dtype of `x`. For channels-last `x`, each ``out[:, p]`` is
        channels-last.
    """
    check_maps("x", x)
    check_tensor("w1", w1, ("P", "R", x.shape[1]), beside=x)
    gates, hidden, channels = w1.shape
    check_tensor("b1", b1, (gates, hidden), beside=x)
    check_tensor("w2", w2, (gates, channels, hidden), beside=x)
    check_tensor("b2", b2, (gates, channels), beside=x)
    if pool is not None:
        check_choice("pool", pool, ("avg", "max"))
    if takes_reference("multi_excite", x, w1, b1, w2, b2):
        return reference.multi_excite(x, w1, b1, w2, b2, complementary=complementary, pool=pool)
    weights = (w1.contiguous(), b1.contiguous(), w2.contiguous(), b2.contiguous())
    return multi_excite_forward(dense(x), *weights, complementary, pool or "none")[0]


@fused_op()
def multi_excite_forward(
    x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, complementary: bool, pool: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    batch, channels, height, width = x.shape
    gates, hidden_width, _ = w1.shape
    if pool != "none":
        out = x.new_empty(batch, gates, channels)
    elif is_channels_last(x):
        out = empty_stack(x, (batch, gates, channels, height, width), (1, 0, 3, 4, 2))
    else:
        out = x.new_empty(batch, gates, channels, height, width)
    mean = empty_float(x, batch, channels)
    peak = empty_float(x, batch if pool == "max" else 0, channels)
    peak_position = torch.empty_like(peak, dtype=torch.int32)
    hidden = empty_float(x, gates, batch, hidden_width)
    sigmoids = empty_float(x, gates, batch, channels)
    return out, mean, peak, peak_position, hidden, sigmoids


@fused_op()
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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(w1), torch.empty_like(b1), torch.empty_like(w2), torch.empty_like(b2)


def _save(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.complementary, ctx.pool = inputs[5:]
    save_tensors(ctx, *inputs[:5], *output[1:])


def _backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, *rest = saved_tensors(ctx)
    grad = dense_stack(grad, is_channels_last(x)) if ctx.pool == "none" else grad.contiguous()
    return *multi_excite_backward(grad, x, *rest, ctx.complementary, ctx.pool), None, None


differentiate(multi_excite_forward, _save, _backward)
