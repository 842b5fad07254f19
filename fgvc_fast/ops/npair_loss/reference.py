import torch
from torch import Tensor
from torch.nn import functional as F

from fgvc_fast.ops.pairwise_distances.reference import pairwise_distances


def npair_loss(features: Tensor, labels: Tensor, *, metric: str = "cosine", include_self: bool = False) -> Tensor:
    batch, branches, _ = features.shape
    similarity = -pairwise_distances(features.flatten(0, 1), metric=metric)  # [B·P, B·P]
    index = torch.arange(batch * branches, device=features.device)
    label, branch = labels[index // branches], index % branches
    same_class, same_branch = label[:, None] == label, branch[:, None] == branch
    near, far = same_class & same_branch, ~same_class & ~same_branch
    positives = near if include_self else near & (index[:, None] != index)
    total = _constraint(similarity, positives, ~near) + _constraint(similarity, same_class ^ same_branch, far)
    return total / (batch * branches)


def _constraint(similarity: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
    """Σₚ log(1 + Σₙ exp(sₙ − sₚ)) as Σₚ softplus(logsumexpₙ sₙ − sₚ), summed over anchors."""
    # Not −inf, whose gradient is NaN for an anchor without negatives.
    lowest = torch.finfo(similarity.dtype).min / 2
    log_sum = similarity.masked_fill(~negatives, lowest).logsumexp(1, keepdim=True)
    return torch.where(positives, -F.logsigmoid(similarity - log_sum), 0).sum()
