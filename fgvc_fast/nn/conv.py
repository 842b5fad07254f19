"""torch's convolution layer on our kernel."""

from torch import Tensor, nn

from fgvc_fast import ops


class Conv2d(nn.Conv2d):
    """`torch.nn.Conv2d` through `ops.conv2d`, with the same arguments and weights."""

    def forward(self, x: Tensor) -> Tensor:
        return convolve(self, x)


def convolve(conv: nn.Conv2d, x: Tensor) -> Tensor:
    if conv.padding_mode != "zeros":
        return nn.Conv2d.forward(conv, x)
    return ops.conv2d(x, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups)
