"""The fusion of two stages that Cross-X and CSE share."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast import ops
from fgvc_fast.models.backbones import FUSED_DEVICES
from fgvc_fast.nn.attention import Pool
from fgvc_fast.nn.blocks import runs_fused
from fgvc_fast.nn.conv_norm import conv_norm, run_layer


def global_pool(x: Tensor, pool: Pool) -> Tensor:
    """Pool the last two axes away."""
    # Not `amax`: its backward compares values, which a compiler may recompute at another precision.
    return x.mean((-2, -1)) if pool == "avg" else x.flatten(-2).max(-1).values


def _window_counts(length: int, enlarged: int, like: Tensor) -> Tensor:
    """[3, length]: how often each tap of a padded 3-tap filter meets each cell, once the axis is enlarged."""
    cells = F.interpolate(torch.eye(length, device=like.device)[None], enlarged, mode="nearest")[0]
    return torch.stack([cells[:, :-1].sum(1), cells.sum(1), cells[:, 1:].sum(1)])


def window_means(x: Tensor, size: Sequence[int]) -> Tensor:
    """[B, C, 3, 3]: the mean of what each tap of a padded 3×3 filter sees of `x`, enlarged to `size`."""
    rows, columns = (_window_counts(length, enlarged, x) for length, enlarged in zip(x.shape[2:], size, strict=True))
    counts = (rows[:, None, :, None] * columns[:, None]).flatten(2).flatten(0, 1)  # [9, H·W], exact in any dtype
    # Scaled by a power of two, which keeps them exact and the sums within float16's range.
    area = size[0] * size[1]
    unit = 2 ** math.ceil(math.log2(area))
    return ((counts / unit).to(x.dtype) @ x.flatten(2).mT * (unit / area)).mT.unflatten(2, (3, 3))


class StageFusion(nn.Module):
    """Narrows the deeper map, enlarges it to the shallower one, adds them and smooths the sum."""

    fused_devices = FUSED_DEVICES  # until `fuse_blocks` sets them

    def __init__(self, shallow_channels: int, deep_channels: int) -> None:
        super().__init__()
        self.narrow = nn.Conv2d(deep_channels, shallow_channels, 1, bias=False)
        self.smooth = nn.Conv2d(shallow_channels, shallow_channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(shallow_channels)

    def forward(self, shallow: Tensor, deep: Tensor, *, pool: Pool | None = None, with_inputs: bool = False) -> Tensor:
        """The fused map, in the shallower one's shape, or pooled. `with_inputs` adds the two maps to it again."""
        size, fast = shallow.shape[2:], runs_fused(self, shallow)
        narrow = partial(run_layer, self.narrow) if fast else self.narrow
        if pool == "avg" and not (self.norm.training or with_inputs):
            # With fixed statistics every step is linear, so the mean can come first and the convolutions see 3×3 maps.
            total = window_means(shallow, size) + narrow(window_means(deep, size))
            return self.norm((ops.conv2d if fast else F.conv2d)(total, self.smooth.weight)).flatten(1)
        total = shallow + F.interpolate(narrow(deep), size, mode="nearest")
        fused = conv_norm(self.smooth, self.norm, total) if fast else self.norm(self.smooth(total))
        fused = fused + total if with_inputs else fused
        return fused if pool is None else global_pool(fused, pool)
