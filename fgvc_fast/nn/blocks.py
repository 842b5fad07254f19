"""timm's residual blocks on fused kernels. Only their `forward` changes, never a weight or a name."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

from fgvc_fast.nn.conv_norm import conv_norm, is_plain
from fgvc_fast.ops._backend import is_exported, takes_reference
from fgvc_fast.ops.max_pool import max_pool

Network = TypeVar("Network", bound=nn.Module)


def runs_fused(module: nn.Module, x: Tensor) -> bool:
    """Whether `fuse_blocks` asked for it on this device. Exported and traced graphs keep to torch's own ops."""
    if is_exported(x):
        return False
    return x.device.type in getattr(module, "fused_devices", ()) and not takes_reference("fused_batch_norm", x)


def _in_turn(conv: Any, norm: Any, x: Tensor, *, attention: Any = None, act: Any = None) -> Tensor:
    """What `conv_norm` computes, by calling each layer."""
    for layer in (conv, norm, attention, act):
        x = x if layer is None else layer(x)
    return x


def _is_usual_pool(layer: Any) -> bool:
    settings = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
    return is_plain(layer, nn.MaxPool2d) and [getattr(layer, name) for name in settings] == [3, 2, 1, 1, False, False]


def stem(net: Any, images: Tensor) -> Tensor:
    """The layers of a timm ResNet before its first stage."""
    if not (runs_fused(net, images) and is_plain(net.bn1, nn.BatchNorm2d)):  # other norms keep their second derivative
        return net.maxpool(_in_turn(net.conv1, net.bn1, images, act=net.act1))
    x = conv_norm(net.conv1, net.bn1, images, act=net.act1)
    return max_pool(x) if _is_usual_pool(net.maxpool) else net.maxpool(x)


def _drops_nothing(block: BasicBlock | Bottleneck) -> bool:
    return not block.training or (block.drop_path is None and isinstance(block.drop_block, nn.Identity))


def _shortcut(downsample: Any, x: Tensor) -> Tensor:
    if downsample is None:
        return x
    if not is_plain(downsample, nn.Sequential) or len(downsample) < 2:
        return downsample(x)
    *pools, conv, norm = downsample
    for pool in pools:
        x = pool(x)
    return conv_norm(conv, norm, x)


def _last_layers(block: Any, x: Tensor, run: Callable[..., Tensor] = conv_norm) -> tuple[nn.Module, nn.Module, Tensor]:
    """The branch's last convolution and norm, and their input."""
    x = run(block.conv1, block.bn1, x, act=block.act1)
    if not hasattr(block, "conv3"):
        return block.conv2, block.bn2, block.aa(x)
    return block.conv3, block.bn3, block.aa(run(block.conv2, block.bn2, x, act=block.act2))


def branch_and_shortcut(block: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """The two terms that a timm block adds before its last ReLU."""
    if runs_fused(block, x):
        return conv_norm(*_last_layers(block, x), attention=block.se), _shortcut(block.downsample, x)
    branch = _in_turn(*_last_layers(block, x, _in_turn), attention=block.se)
    return branch, x if block.downsample is None else block.downsample(x)


class FusedBasicBlock(BasicBlock):
    def forward(self, x: Tensor) -> Tensor:
        if not (runs_fused(self, x) and _drops_nothing(self)):
            return super().forward(x)
        return conv_norm(
            *_last_layers(self, x), attention=self.se, residual=_shortcut(self.downsample, x), act=self.act2
        )


class FusedBottleneck(Bottleneck):
    def forward(self, x: Tensor) -> Tensor:
        if not (runs_fused(self, x) and _drops_nothing(self)):
            return super().forward(x)
        return conv_norm(
            *_last_layers(self, x), attention=self.se, residual=_shortcut(self.downsample, x), act=self.act3
        )


class FusedResNet(ResNet):
    def forward_features(self, x: Tensor) -> Tensor:
        if self.grad_checkpointing:
            return super().forward_features(x)
        net: Any = self  # timm adds the stages by name
        return net.layer4(net.layer3(net.layer2(net.layer1(stem(net, x)))))


_FUSED: dict[type, type] = {BasicBlock: FusedBasicBlock, Bottleneck: FusedBottleneck, ResNet: FusedResNet}


def fuse_blocks(model: Network, devices: Collection[str] = ("cpu", "cuda")) -> Network:
    """Put every timm ResNet or ResNeXt block in `model` on our ops, in place, and return the model.

    These are `fused_batch_norm` and, on a CPU, `conv2d` and the stem's pooling. Weights, state-dict keys and results
    stay as they were. Layers that the ops do not cover, such as other norms or those with hooks, run as before.

    Args:
        model: Any module.
        devices: The kinds of device on which to fuse. `()` turns fusion off again.
    """
    for module in model.modules():
        module.__class__ = _FUSED.get(type(module), type(module))
        # timm's feature networks hold the stem, and some of our own layers choose their route in the same way.
        if type(module) in _FUSED.values() or hasattr(module, "feature_info") or hasattr(module, "fused_devices"):
            vars(module)["fused_devices"] = tuple(devices)
    return model
