"""Unmasked attention by the faster route for the device. It keeps no T×T map for the backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_fast.ops._backend import takes_reference
from fgvc_fast.ops._checks import check_tensor
from fgvc_fast.ops._layout import empty_stack
from fgvc_fast.ops._registration import Context, differentiate, empty_float, fused_op, save_tensors, saved_tensors

# torch's kernel uses the matrix units of Intel's AMX, and ours does not.
_HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))


def _dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def self_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """softmax(qkᵀ/√d)·v for three [B, heads, T, d] tensors, in the dtype of `values`.

    On a GPU this is torch's `scaled_dot_product_attention`, which also serves as the reference.
    """
    check_tensor("values", values, ("B", "heads", "T", "d"))
    check_tensor("queries", queries, tuple(values.shape), beside=values)
    check_tensor("keys", keys, tuple(values.shape), beside=values)
    queries, keys = queries.to(values.dtype), keys.to(values.dtype)
    if not values.is_cpu or _HAS_AMX or takes_reference("self_attention", values):
        return F.scaled_dot_product_attention(queries, keys, values)
    return self_attention_forward(_dense_rows(queries), _dense_rows(keys), _dense_rows(values))[0]


def _empty_heads(like: Tensor) -> Tensor:
    """Stored token by token, so that joining the heads copies nothing."""
    return empty_stack(like, like.shape, (0, 2, 1, 3))


@fused_op(toolkit=None)
def self_attention_forward(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    log_norms = empty_float(values, *values.shape[:3])
    return _empty_heads(values), log_norms


@fused_op(toolkit=None)
def self_attention_backward(
    grad: Tensor, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, log_norms: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_heads(queries), _empty_heads(keys), _empty_heads(values)


def _save(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    save_tensors(ctx, *inputs, *output)


def _backward(ctx: Context, grad: Tensor) -> tuple[Tensor, ...]:
    return self_attention_backward(_dense_rows(grad), *saved_tensors(ctx))


differentiate(self_attention_forward, _save, _backward)
