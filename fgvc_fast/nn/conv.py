"""torch's convolution layer on our kernel."""

import torch
from torch import Tensor, nn

from fgvc_fast import ops


class Conv2d(nn.Conv2d):
    """`torch.nn.Conv2d` through `ops.conv2d`, with the same arguments and weights."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript cannot compile our routes
            return convolve(self, input)
        return self._conv_forward(input, self.weight, self.bias)


def convolve(conv: nn.Conv2d, x: Tensor) -> Tensor:
    if conv.padding_mode != "zeros":
        return nn.Conv2d.forward(conv, x)
    return ops.conv2d(x, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups)
