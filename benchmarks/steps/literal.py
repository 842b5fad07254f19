"""The models as their papers state them, in plain vectorised PyTorch, with the same weights."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.ops import baselines
from fgvc_fast import ops
from fgvc_fast.models import Model, transformer
from fgvc_fast.models.fusion import StageFusion, global_pool
from fgvc_fast.nn import SplitAttention, fuse_blocks


class BranchingSplitAttention(SplitAttention):
    """Builds every full-width branch, weights them and sums them."""

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(2).mT.unflatten(2, (self.groups, -1)).transpose(1, 2)  # [B, G, HW, K/G]
        branches = tokens @ self.weight.flatten(1).T.unflatten(0, (self.groups, -1))  # [B, G, HW, C]
        attention = self.attend(branches.sum(1).mean(1)).to(branches.dtype)
        return (attention[:, :, None] * branches).sum(1).to(x.dtype).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)


class ConvolvingFusion(StageFusion):
    """Convolves the whole map before pooling it, in inference too."""

    def forward(self, shallow: Tensor, deep: Tensor, *, pool: Any = None, with_inputs: bool = False) -> Tensor:
        fused = super().forward(shallow, deep, with_inputs=with_inputs)
        return fused if pool is None else global_pool(fused, pool)


def _attend_by_map(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Hands on the attention map where our models hand on its queries and keys."""
    attention = (queries * keys.shape[3] ** -0.5 @ keys.mT).softmax(3).to(values.dtype)
    return attention @ values, attention.detach(), attention.detach()


def _chain_of_maps(maps: Sequence[Tensor], _: Any, *, rows: Sequence[int], residual: float) -> Tensor:
    identity = torch.eye(maps[0].shape[3], dtype=maps[0].dtype, device=maps[0].device)
    layers = [(1 - residual) * each + residual * identity if residual else each for each in maps]
    return reduce(lambda chain, layer: layer @ chain, layers)[:, :, : len(rows)].mean(2)


def _excite(*tensors: Tensor, complementary: bool, pool: str | None) -> Tensor:
    x, w1, b1, w2, b2 = tensors
    return baselines.multi_excite(x, w1, b1, w2, b2, complementary, pool, baselines.MAXIMA["max"])


def _bilinear_pool(x: Tensor, y: Tensor | None, *, eps: float) -> Tensor:
    return baselines.bilinear_pool(x, y, eps)


def literal_copy(model: Model[Any]) -> Model[Any]:
    """To be called under `literal_ops`."""
    model = fuse_blocks(copy.deepcopy(model), devices=())
    literal = {SplitAttention: BranchingSplitAttention, StageFusion: ConvolvingFusion}
    for module in model.modules():
        module.__class__ = literal.get(type(module), type(module))
    return model


@contextmanager
def literal_ops() -> Iterator[None]:
    """The ops on large tensors take the op benchmark's expert forms, and the small ones their references."""
    forms = {
        "attention_rollout": _chain_of_maps,
        "bilinear_pool": _bilinear_pool,
        "crop_regions": baselines.crop_by_grid,
        "multi_excite": _excite,
    }
    with (
        ops.use_backend("reference"),
        mock.patch.multiple(ops, **forms),  # type: ignore[call-overload]
        mock.patch.object(transformer, "_attend", _attend_by_map),
    ):
        yield
