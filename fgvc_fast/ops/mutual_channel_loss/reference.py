import torch
from torch import Tensor

from fgvc_fast.ops._precision import widen
from fgvc_fast.ops.cross_channel_max_pool.reference import cross_channel_max_pool


def mutual_channel_loss(
    x: Tensor, target: Tensor, num_classes: int, *, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    maps = widen(x).flatten(2)  # [B, C, S]
    masked = maps if mask is None else maps * mask[:, None]
    log_probabilities = cross_channel_max_pool(masked, num_classes).mean(2).log_softmax(1)  # [B, K]
    # A bad index raises on the CPU. Elsewhere it would kill the process's device context, so it becomes NaN.
    index = target if target.is_cpu else target.clamp(0, num_classes - 1)
    losses = torch.where(index == target, -log_probabilities.gather(1, index[:, None])[:, 0], torch.nan)

    size, larger = x.shape[1] // num_classes, x.shape[1] % num_classes
    sizes = size + (torch.arange(num_classes, device=x.device) >= num_classes - larger)
    coverage = cross_channel_max_pool(maps.softmax(2), num_classes).sum(2)  # [B, K]
    return losses.mean(), (1 - coverage / sizes).mean()
