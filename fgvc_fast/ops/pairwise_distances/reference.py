import torch
from torch import Tensor

from fgvc_fast.ops._precision import widen, without_autocast

ZERO_SQUARED_NORM = 1e-24  # a row at or below it has no direction


def pairwise_distances(x: Tensor, y: Tensor | None = None, *, metric: str = "euclidean") -> Tensor:
    left = widen(x)
    right = left if y is None else widen(y)
    with without_autocast(x):
        products = left @ right.T
    if metric == "dot":
        return -products
    left_squares, right_squares = left.square().sum(1)[:, None], right.square().sum(1)
    if metric == "cosine":
        return 1 - products * _inverse_norm(left_squares) * _inverse_norm(right_squares)
    distances = (left_squares + right_squares - 2 * products).clamp(min=0)
    if y is None:  # a product, so that a NaN stays one
        distances = distances * (1 - torch.eye(len(x), dtype=left.dtype, device=x.device))
    return distances


def _inverse_norm(squared_norms: Tensor) -> Tensor:
    return torch.where(squared_norms <= ZERO_SQUARED_NORM, 0, squared_norms.clamp(min=ZERO_SQUARED_NORM).rsqrt())
