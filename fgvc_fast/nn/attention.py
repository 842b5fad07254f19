"""Channel attention."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast import ops
from fgvc_fast.nn.norm import VectorBatchNorm

Pool = Literal["avg", "max"]


def _linear_init(*shape: int, fan_in: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))


class MultiExcitation(nn.Module):
    """One squeeze and several channel gates: SE with one branch, OSME with more, CSE with `complementary`.

    Maps [B, C, H, W] to [B, branches, C, H, W], or to [B, branches, C] with `pool`, which never builds the maps.
    """

    def __init__(
        self,
        channels: int,
        branches: int = 2,
        *,
        reduction: int = 16,
        complementary: bool = False,
        pool: Pool | None = None,
    ) -> None:
        super().__init__()
        hidden = max(channels // reduction, 1)
        self.complementary = complementary
        self.pool = pool
        self.w1 = _linear_init(branches, hidden, channels, fan_in=channels)
        self.b1 = _linear_init(branches, hidden, fan_in=channels)
        self.w2 = _linear_init(branches, channels, hidden, fan_in=hidden)
        self.b2 = _linear_init(branches, channels, fan_in=hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.excite(x, self.pool)

    def excite(self, x: Tensor, pool: Pool | None = None) -> Tensor:
        """The same gates with another pooling."""
        return ops.multi_excite(x, self.w1, self.b1, self.w2, self.b2, complementary=self.complementary, pool=pool)


class ECA(nn.Module):
    """Efficient channel attention: x * sigmoid(a 1-D filter along the channel means).

    The filter starts at zero, so every gate starts at one half. Its default size grows with log2(channels).
    """

    def __init__(self, channels: int, kernel_size: int | None = None) -> None:
        super().__init__()
        if kernel_size is None:
            kernel_size = int((math.log2(channels) + 1) / 2) | 1
        if kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, got {kernel_size}")
        self.filter = nn.Parameter(torch.zeros(kernel_size))

    def gate(self, means: Tensor) -> Tensor:
        """The factors [B, C] for the channel means [B, C]."""
        size = self.filter.shape[0]
        # A sum over windows, since convolution libraries are slow on a single channel.
        return (F.pad(means, (size // 2, size // 2)).unfold(1, size, 1) * self.filter).sum(2).sigmoid()

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean((2, 3))).to(x.dtype)[:, :, None, None]


class SplitAttention(nn.Module):
    """A ResNeXt block's last 1x1 convolution, with a softmax over its `groups` branches for each output channel.

    Weighting the full-width branches and summing them equals one convolution whose weights are scaled per image,
    so the branches are never built. The layer takes over `conv`'s weight and starts as the same function.
    """

    def __init__(self, conv: nn.Conv2d, groups: int, *, reduction: int = 16, min_hidden: int = 4) -> None:
        super().__init__()
        if conv.kernel_size != (1, 1) or conv.stride != (1, 1) or conv.groups != 1 or conv.bias is not None:
            raise ValueError(f"conv must be a dense 1x1 convolution with stride 1 and no bias, got {conv}")
        if conv.in_channels % groups:
            raise ValueError(f"groups must divide the {conv.in_channels} input channels, got {groups}")
        hidden = max(conv.out_channels // reduction, min_hidden)
        self.groups = groups
        self.weight = conv.weight
        self.squeeze = nn.Sequential(
            nn.Linear(conv.out_channels, hidden, bias=False), VectorBatchNorm(hidden), nn.ReLU()
        )
        self.excite = nn.Parameter(torch.zeros(groups * conv.out_channels, hidden))

    def attend(self, means: Tensor) -> Tensor:
        """The branches' weights [B, G, C], which average 1, for the channel means [B, C] of their sum."""
        summary = self.squeeze(means)
        # Unbounded, an unusual image gets a gain of up to `groups`, which compounds from block to block in eval mode.
        scores = (F.linear(summary, self.excite) / summary.shape[1] ** 0.5).tanh()
        return self.groups * scores.unflatten(1, (self.groups, -1)).softmax(1)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(2).mT  # [B, HW, K]
        weight = self.weight.flatten(1).to(x.dtype)  # [C, K]
        # Not `mean`, whose backward pass would fill a whole map.
        attention = self.attend(F.linear(tokens.sum(1) / tokens.shape[1], weight)).to(x.dtype)
        by_group = weight.T.contiguous().unflatten(0, (self.groups, -1))  # [G, K/G, C]
        out = tokens @ (attention[:, :, None] * by_group).flatten(1, 2)  # [B, HW, K] @ [B, K, C]
        return out.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
