"""timm's residual blocks on fused kernels. Only their `forward` changes, never a weight or a name."""

from collections.abc import Collection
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


def _pool(layer: Any, x: Tensor) -> Tensor:
    settings = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
    usual = is_plain(layer, nn.MaxPool2d) and [getattr(layer, name) for name in settings] == [3, 2, 1, 1, False, False]
    return max_pool(x) if usual else layer(x)


def stem(net: Any, images: Tensor) -> Tensor:
    """The layers of a timm ResNet before its first stage."""
    if runs_fused(net, images):
        return _pool(net.maxpool, conv_norm(net.conv1, net.bn1, images, act=net.act1))
    return net.maxpool(net.act1(net.bn1(net.conv1(images))))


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


def _last_layers(block: Any, x: Tensor) -> tuple[nn.Module, nn.Module, Tensor]:
    """The branch's last convolution and norm, and their input."""
    x = conv_norm(block.conv1, block.bn1, x, act=block.act1)
    if not hasattr(block, "conv3"):
        return block.conv2, block.bn2, block.aa(x)
    return block.conv3, block.bn3, block.aa(conv_norm(block.conv2, block.bn2, x, act=block.act2))


def branch_and_shortcut(block: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """The two terms that a timm block adds before its last ReLU."""
    if runs_fused(block, x):
        return conv_norm(*_last_layers(block, x), attention=block.se), _shortcut(block.downsample, x)
    if isinstance(block, Bottleneck):
        layers = [block.conv1, block.bn1, block.act1, block.conv2, block.bn2, block.act2, block.aa]
        layers += [block.conv3, block.bn3, block.se]
    else:
        layers = [block.conv1, block.bn1, block.act1, block.aa, block.conv2, block.bn2, block.se]
    branch = x
    for layer in layers:
        branch = branch if layer is None else layer(branch)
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
    """Make every timm ResNet or ResNeXt block in `model` use `fused_batch_norm`, in place, and return the model.

    Its weights, state-dict keys and results stay as they were. Layers that the op does not cover, such as other norms
    or those with hooks, run as before.

    Args:
        model: Any module.
        devices: The kinds of device on which to fuse. `()` turns fusion off again.
    """
    for module in model.modules():
        module.__class__ = _FUSED.get(type(module), type(module))
        if type(module) in _FUSED.values() or hasattr(module, "feature_info"):  # timm's feature networks hold the stem
            vars(module)["fused_devices"] = tuple(devices)
    return model
