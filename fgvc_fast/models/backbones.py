"""timm backbones by name. Widths and grids are measured from them, never written down."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import timm
import torch
from timm.models import PretrainedCfg
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from fgvc_fast.nn.blocks import fuse_blocks, runs_fused, stem
from fgvc_fast.nn.conv_norm import run_layer
from fgvc_fast.ops import use_backend
from fgvc_fast.validation import InputError, check_name

ResidualBlock = BasicBlock | Bottleneck
FUSED_DEVICES = ("cpu",)  # where fused blocks have measured faster
STEM = ["conv1", "bn1", "act1", "maxpool"]


def pretrained_config(name: str) -> PretrainedCfg:
    """What timm records about a backbone's weights."""
    architecture, tag = timm.models.split_model_name_tag(name)
    if not timm.is_model(architecture):
        check_name("backbone", architecture, timm.list_models())
    if tag:
        check_name("backbone", name, timm.list_models(f"{architecture}.*", include_tags=True))
    return timm.get_pretrained_cfg(name) or PretrainedCfg()


def full_name(name: str) -> str:
    """`name` with the tag of the weights that timm takes it to mean."""
    tag = pretrained_config(name).tag
    return f"{name}.{tag}" if tag and "." not in name else name


@dataclass(frozen=True)
class BackboneSpec:
    """Which backbone to build, and for what input."""

    name: str
    pretrained: bool
    image_size: int

    def unsuitable(self, reason: str) -> InputError:
        """The error that refuses this backbone."""
        return InputError(f"backbone {self.name!r} does not suit this model: {reason}")

    def create(self, **arguments: Any) -> Any:
        """Build the timm network, without its classifier."""
        try:
            network = timm.create_model(self.name, pretrained=self.pretrained, num_classes=0, **arguments)
        except OSError as error:
            raise InputError(f"cannot get the weights of backbone {self.name!r}: {error}") from error
        except (RuntimeError, TypeError, ValueError, AssertionError, IndexError) as error:
            given = ", ".join(f"{name}={value}" for name, value in arguments.items() if value is not None)
            raise self.unsuitable(f"timm cannot build it with {given} ({error!r})") from error
        return fuse_blocks(network, FUSED_DEVICES)

    def probe(self, network: nn.Module, image_size: int | None = None) -> Any:
        """The network's output, for its shapes only. Its statistics and mode stay as they were."""
        size, was_training = image_size or self.image_size, network.training
        try:
            with torch.no_grad(), use_backend("reference"):  # on the CPU, whatever back end the user insists on
                with suppress(RuntimeError):  # an empty batch costs nothing, but some networks cannot reshape one
                    return network.eval()(torch.zeros(0, 3, size, size))
                return network(torch.zeros(1, 3, size, size))
        except (RuntimeError, AssertionError) as error:
            raise self.unsuitable(f"it fails on {size}-pixel images: {error}") from error
        finally:
            network.train(was_training)

    def early_layers(self, model: nn.Module, stages: int) -> list[nn.Module]:
        """Each timm network's stem and first `stages` stages. Stage 1 has stride 4, and each later one doubles it."""
        if not stages:
            return []
        early: list[nn.Module] = []
        for network in model.modules():
            taps = getattr(network, "feature_info", [])  # a list, which a feature network wraps
            names = [tap["module"] for tap in getattr(taps, "info", taps) if tap["reduction"] <= 2 << stages]
            ends = tuple(f"{name}.".replace(".", "_") for name in names)  # as feature networks flatten them
            layers = [(f"{name}.".replace(".", "_"), layer) for name, layer in network.named_modules()]
            last = max((index for index, (name, _) in enumerate(layers) if name.startswith(ends)), default=0)
            early += [layer for _, layer in layers[1 : last + 1]]
        if not early:
            raise InputError(f"backbone {self.name!r} has no early stages to freeze; set frozen_stages=0")
        return early


class ConvBackbone(nn.Module):
    """The maps [B, C, H, W] of `count` consecutive stages of a convolutional network, shallowest first.

    They end at the last stage, or `skip` stages before it. `arguments` go to timm.
    """

    def __init__(self, spec: BackboneSpec, count: int = 1, *, skip: int = 0, **arguments: Any) -> None:
        super().__init__()
        if pretrained_config(spec.name).fixed_input_size:
            raise spec.unsuitable("it needs a convolutional network that takes any image size")
        self.is_vgg = spec.name.startswith("vgg")
        skip += self.is_vgg  # timm counts VGG's last pooling layer as a stage
        self.spec = spec
        self.net = spec.create(features_only=True, out_indices=tuple(range(-count - skip, -skip)), **arguments)
        self.is_resnet = [name for name, _ in self.net.named_children()][:5] == [*STEM, "layer1"] and any(
            isinstance(module, ResidualBlock) for module in self.net.modules()
        )
        self.channels: list[int] = self.net.feature_info.channels()
        self.stride: int = self.net.feature_info.reduction()[-1]
        maps = spec.probe(self.net)
        if [stage.shape[1] for stage in maps] != self.channels:
            raise spec.unsuitable("it needs feature maps with the channels first")
        self.grid: int = maps[-1].shape[-1]

    def forward(self, images: Tensor) -> list[Tensor]:
        if self.is_vgg and runs_fused(self.net, images):
            return self._layer_by_layer(images)
        stages = [stage for name, stage in self.net.items() if name not in STEM] if self.is_resnet else []
        if len(stages) < len(self.channels):
            return self.net(images)
        maps = [stem(self.net, images)]
        for stage in stages:
            maps = [*maps, stage(maps[-1])][-len(self.channels) :]
        return maps

    def _layer_by_layer(self, x: Tensor) -> list[Tensor]:
        maps = []
        for name, layer in self.net.items():
            x = run_layer(layer, x)
            if name in self.net.return_layers:
                maps.append(x)
        return maps

    def twin(self) -> Self:
        """The same parameters with separate running statistics, for inputs of another kind."""
        return copy.deepcopy(self, {id(parameter): parameter for parameter in self.parameters()})

    def residual_stages(self) -> list[nn.Sequential]:
        """The stages of a ResNet or ResNeXt, for methods that change its blocks. Other networks are refused."""
        stages = [stage for stage in self.net.children() if isinstance(stage, nn.Sequential)]
        stages = [stage for stage in stages if all(isinstance(block, ResidualBlock) for block in stage)]
        if not stages:
            raise self.spec.unsuitable("it needs the residual blocks of timm's ResNet family")
        return stages

    def residual_blocks(self) -> list[ResidualBlock]:
        """Every block of `residual_stages`."""
        return [block for stage in self.residual_stages() for block in stage if isinstance(block, ResidualBlock)]
