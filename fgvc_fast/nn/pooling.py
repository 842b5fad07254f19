"""Pooling across channels and across pairs of channels."""

from torch import Tensor, nn

from fgvc_fast import ops


class CrossChannelMaxPool(nn.Module):
    """The maximum over each group of consecutive channels: [B, C, H, W] to [B, num_groups, H, W]."""

    def __init__(self, num_groups: int) -> None:
        super().__init__()
        self.num_groups = num_groups

    def forward(self, x: Tensor) -> Tensor:
        return ops.cross_channel_max_pool(x, self.num_groups)


class BilinearPool(nn.Module):
    """Mean outer product, signed root and L2 norm: [B, Cx, H, W] with itself or [B, Cy, H, W], to [B, Cx * Cy]."""

    def __init__(self, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        return ops.bilinear_pool(x, y, eps=self.eps)
