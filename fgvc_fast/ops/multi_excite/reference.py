import torch
from torch import Tensor
from torch.nn import functional as F

from fgvc_fast.ops._precision import widen, without_autocast


def multi_excite(
    x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, *, complementary: bool = False, pool: str | None = None
) -> Tensor:
    maps = widen(x, w1, b1, w2, b2)
    w1, b1, w2, b2 = (weight.to(maps.dtype) for weight in (w1, b1, w2, b2))
    mean = maps.mean((2, 3))  # [B, C]
    left = torch.ones_like(mean)
    gates = []
    with without_autocast(x):
        for p in range(len(w1)):
            sigmoid = F.linear(F.linear(left * mean, w1[p], b1[p]).relu(), w2[p], b2[p]).sigmoid()
            gates.append(left * sigmoid)
            if complementary:
                left = left * (1 - sigmoid)
    gate = torch.stack(gates, 1)  # [B, P, C]
    if pool is None:
        return (gate[..., None, None] * maps[:, None]).to(x.dtype)
    # Gates are positive, so they commute with both kinds of pooling.
    pooled = mean if pool == "avg" else maps.flatten(2).max(2).values
    return (gate * pooled[:, None]).to(x.dtype)
