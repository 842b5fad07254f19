import torch
from torch import Tensor

from fgvc_fast.ops._precision import widen

MAX_COORDINATE = 2**29  # so that extents fit 32 bits


def crop_regions(images: Tensor, boxes: Tensor, size: int) -> Tensor:
    x0, y0, x1, y1 = boxes.long().clamp(-MAX_COORDINATE, MAX_COORDINATE).unbind(2)
    source = widen(images)[:, None].expand(-1, boxes.shape[1], -1, -1, -1)  # [B, M, C, H, W]
    rows = _resample(source.mT, y0, y1, size).mT  # [B, M, C, size, W]
    return _resample(rows, x0, x1, size).to(images.dtype)


def _resample(source: Tensor, start: Tensor, end: Tensor, size: int) -> Tensor:
    """Sample the last axis at `size` even steps from `start` to `end` − 1, both [B, M]."""
    start, end = start[..., None, None, None], end[..., None, None, None]
    length, steps = source.shape[-1], max(size - 1, 1)
    # Integers, so that every back end lands on the same pixels.
    scaled = torch.arange(size, device=source.device) * (end - start - 1)
    low, remainder = start + scaled // steps, scaled % steps
    fraction = remainder.to(source.dtype) / steps

    def pixels(index: Tensor) -> Tensor:
        inside = (index >= 0) & (index < length) & (end > start)
        return torch.where(inside, source.gather(-1, index.clamp(0, length - 1).expand(*source.shape[:-1], size)), 0)

    return pixels(low) * (1 - fraction) + pixels(low + (remainder > 0)) * fraction
