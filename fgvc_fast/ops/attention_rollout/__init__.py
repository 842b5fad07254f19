"""Attention rollout from queries and keys, without the attention maps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fgvc_fast.ops._backend import takes_reference
from fgvc_fast.ops._checks import check_count, check_fraction, check_tensor
from fgvc_fast.ops._registration import empty_float, fused_op
from fgvc_fast.ops.attention_rollout import reference

MAX_HEAD_WIDTH = 128  # a GPU program holds whole queries and keys


def attention_rollout(
    queries: Sequence[Tensor], keys: Sequence[Tensor], *, rows: Sequence[int] = (0,), residual: float = 0.0
) -> Tensor:
    """Per head, the mean of `rows` of Â_L ⋯ Â₁, where Â = (1 − residual)·softmax(qkᵀ/√d) + residual·I.

    The rows are carried down the layers as one vector, so no T×T map is stored. There is no gradient.

    Args:
        queries, keys: one [B, heads, T, d] tensor per layer, first layer first. Views of a fused qkv are not copied.
        rows: the tokens whose attention is followed, such as the class and distillation tokens.
        residual: the weight of the skip connection, between 0 and 1.

    Returns:
        [B, heads, T] in float32, or float64 for float64 inputs. Each vector sums to 1.
    """
    if len(queries) != len(keys) or len(keys) == 0:
        raise ValueError(f"need queries and keys for each of one or more layers, got {len(queries)} and {len(keys)}")
    first = queries[0]
    check_tensor("queries[0]", first, ("B", "heads", "T", "d"))
    for name, tensors in (("queries", queries), ("keys", keys)):
        for layer, tensor in enumerate(tensors):
            check_tensor(f"{name}[{layer}]", tensor, first.shape, beside=first)
    check_count("the head width d", first.shape[3], 1, MAX_HEAD_WIDTH)
    if len(rows) == 0:
        raise ValueError(f"rows must name at least one token, got {rows}")
    for row in rows:
        check_count("each of rows", row, 0, first.shape[2] - 1)
    check_fraction("residual", residual)

    dtype = first.dtype
    for tensor in (*queries, *keys):
        dtype = torch.promote_types(dtype, tensor.dtype)
    queries, keys = ([_prepare(tensor, dtype) for tensor in tensors] for tensors in (queries, keys))
    if takes_reference("attention_rollout", queries[0]):
        return reference.attention_rollout(queries, keys, rows=rows, residual=residual)
    return attention_rollout_forward(queries, keys, list(rows), residual)


def _prepare(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = tensor.detach().to(dtype)
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


@fused_op()
def attention_rollout_forward(queries: list[Tensor], keys: list[Tensor], rows: list[int], residual: float) -> Tensor:
    return empty_float(queries[0], *queries[0].shape[:3])
