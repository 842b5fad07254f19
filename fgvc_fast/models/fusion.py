"""The fusion of two stages that Cross-X and CSE share."""

import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast.nn.attention import Pool


def global_pool(x: Tensor, pool: Pool) -> Tensor:
    """Pool the last two axes away."""
    # Not `amax`: its backward compares values, which a compiler may recompute at another precision.
    return x.mean((-2, -1)) if pool == "avg" else x.flatten(-2).max(-1).values


class StageFusion(nn.Module):
    """Narrows the deeper map, enlarges it to the shallower one, adds them and smooths the sum."""

    def __init__(self, shallow_channels: int, deep_channels: int) -> None:
        super().__init__()
        self.narrow = nn.Conv2d(deep_channels, shallow_channels, 1, bias=False)
        self.smooth = nn.Conv2d(shallow_channels, shallow_channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(shallow_channels)

    def forward(self, shallow: Tensor, deep: Tensor, *, with_inputs: bool = False) -> Tensor:
        """The fused map, in the shallower one's shape. `with_inputs` adds the two maps to it again."""
        total = shallow + F.interpolate(self.narrow(deep), shallow.shape[2:], mode="nearest")
        fused = self.norm(self.smooth(total))
        return fused + total if with_inputs else fused
