import torch
from torch import Tensor
from torch.nn import functional as F

from fgvc_fast.ops._precision import widen, without_autocast


def bilinear_pool(x: Tensor, y: Tensor | None = None, *, eps: float = 1e-5) -> Tensor:
    left = widen(x).flatten(2)  # [B, Cx, S]
    right = left if y is None else widen(y).flatten(2)
    with without_autocast(x):
        gram = (left @ right.mT).flatten(1) / left.shape[2]
    # The 1 keeps the root's derivative finite where the sign is 0.
    roots = gram.sign() * torch.where(gram == 0, 1, gram.abs() + eps).sqrt()
    return F.normalize(roots, dim=1).to(x.dtype)
