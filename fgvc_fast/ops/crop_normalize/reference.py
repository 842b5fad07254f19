from collections.abc import Sequence

import torch
from torch import Tensor


def crop_normalize(
    pixels: Tensor, windows: Tensor, size: int, mean: Sequence[float], scale: Sequence[float], dtype: torch.dtype
) -> Tensor:
    count = pixels.shape[0]
    if count == 0:
        pixels = pixels.new_zeros(1, 3)  # every square is outside, but needs something to gather
    corner, width, mirrored, upended = windows.long().view(-1, 4, 1, 1).unbind(1)  # [B, 1, 1]
    inside = (corner >= 0) & (corner < count) & (width >= 0) & (width <= count)  # so that the next line cannot overflow
    inside = inside & (corner + (size - 1) * width + size <= count)
    steps = torch.arange(size, device=pixels.device)
    rows = torch.where(upended != 0, size - 1 - steps, steps).mT
    columns = torch.where(mirrored != 0, size - 1 - steps, steps)
    index = torch.where(inside, corner + rows * width + columns, 0)  # [B, size, size]
    squares = pixels.index_select(0, index.flatten()).unflatten(0, index.shape)
    channels = squares.to(torch.promote_types(dtype, torch.float32)).unbind(3)
    values = [torch.where(inside, (channels[c] - mean[c]) * scale[c], 0) for c in range(3)]
    return torch.stack(values, 3).to(dtype).permute(0, 3, 1, 2)
