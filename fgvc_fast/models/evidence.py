"""What a model shows of its reasons, as plain data, and Grad-CAM for the models that have nothing of their own."""

import copy
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_fast.models.backbones import ConvBackbone
from fgvc_fast.validation import InputError


@dataclass(frozen=True)
class Evidence:
    """Named heat maps and boxes for a batch, in the pixels of the model's input.

    Attributes:
        maps: Each [B, H, W], not negative, and on any scale.
        boxes: Each [B, M, 4] as x0 y0 x1 y1, end exclusive. They may pass the edge; empty ones are padding.
    """

    maps: dict[str, Tensor] = field(default_factory=dict)
    boxes: dict[str, Tensor] = field(default_factory=dict)


class Branches(nn.Identity):
    """Names the second axis of the tensors [B, branches, ...] that pass through, so that each gets its own Grad-CAM."""

    def __init__(self, names: Sequence[str] | int) -> None:
        super().__init__()
        self.names = [f"branch {number + 1}" for number in range(names)] if isinstance(names, int) else list(names)


def enlarge(maps: Tensor, images: Tensor) -> Tensor:
    """Maps [B, h, w] whose cells tile the images, at the images' size."""
    return F.interpolate(maps[:, None].detach().float(), images.shape[2:], mode="bilinear")[:, 0]


def spread_patches(values: Tensor, size: int, stride: int, images: Tensor) -> Tensor:
    """Values [B, rows, columns] of patches that may overlap or stop short of the edge, at the images' size."""
    y, x = (
        (torch.arange(side, device=values.device) + 0.5 - (size - stride) / 2) / (stride * cells) * 2 - 1
        for side, cells in zip(images.shape[2:], values.shape[1:], strict=True)
    )
    points = torch.stack(torch.meshgrid(x, y, indexing="xy"), 2).expand(len(values), -1, -1, -1)
    return F.grid_sample(values[:, None].float(), points, padding_mode="border", align_corners=False)[:, 0]


def _on_grid(x: Tensor, images: Tensor) -> Tensor | None:
    """A layer's output as a map [B, C, h, w], or None if it has no positions."""
    aspect = images.shape[2] / images.shape[3]
    if x.ndim < 3 or len(x) != len(images):
        return None
    if x.ndim == 3:  # tokens [B, T, C], of which the first few may not be patches
        columns = int(math.sqrt(x.shape[1] / aspect))
        rows = round(columns * aspect)
        x = x[:, x.shape[1] - rows * columns :].unflatten(1, (rows, columns)).movedim(3, 1)
    for layout in (x.flatten(1, -3), x.flatten(3).movedim(3, 1)):  # channels first, then last
        rows, columns = layout.shape[2:]
        if rows * columns > 1 and abs(rows - columns * aspect) < max(aspect, 1):
            return layout
    return None


def _candidate_layers(stream: nn.Module) -> list[nn.Module]:
    """The layers whose output may be the last feature map."""
    if isinstance(stream, ConvBackbone):
        return [stream]
    # Attention's inner tensors can look like maps, and the map in VGG's head does not reach the image's edge.
    inner = nn.Linear | nn.Dropout | nn.Identity
    return [
        layer for name, layer in stream.named_modules() if not isinstance(layer, inner) and "pre_logits" not in name
    ]


def _last_map(outputs: list[Tensor], score: Tensor, images: Tensor) -> Tensor:
    """Grad-CAM before its ReLU, on the last output whose positions reach the score.

    In a transformer that reads a class token, that is the input of the last attention layer.
    """
    for output in reversed(outputs):
        if (activation := _on_grid(output, images)) is None:
            continue
        (gradient,) = torch.autograd.grad(score, output, retain_graph=True, materialize_grads=True)
        if (on_grid := _on_grid(gradient, images)) is not None and on_grid.any():
            # Each position's own gradient. The mean equals it under average pooling, and under attention, maximum
            # or bilinear pooling would credit places that the logit does not depend on.
            return enlarge((on_grid.float() * activation).sum(1), images)
    return torch.zeros_like(images[:, 0], dtype=torch.float32)


@torch.inference_mode(False)
@torch.enable_grad()
def grad_cam(model: nn.Module, images: Tensor, targets: Tensor, streams: Sequence[nn.Module] = ()) -> Evidence:
    """Where the logits of `targets` [B] come from (Selvaraju et al., 2017): one map, or one for each of `Branches`.

    The map is summed over `streams`, by default the model's convolutional backbones, or else the whole model.
    """
    if any(tensor.is_inference() for tensor in (*model.parameters(), *model.buffers())):
        model, streams = copy.deepcopy((model, streams))  # autograd refuses tensors made in inference mode
    streams = streams or [module for module in model.modules() if isinstance(module, ConvBackbone)] or [model]
    markers = [module for module in model.modules() if isinstance(module, Branches)]
    outputs: list[list[Tensor]] = [[] for _ in streams]
    branch = 0

    def record(seen: list[Tensor], _module: nn.Module, _inputs: Any, output: Any) -> None:
        last = output[-1] if isinstance(output, list | tuple) else output
        if isinstance(last, Tensor) and last.requires_grad:
            seen.append(last)

    def keep_branch(gradient: Tensor) -> Tensor:
        return torch.zeros_like(gradient).select_scatter(gradient[:, branch], 1, branch)

    def mark(_module: nn.Module, _inputs: Any, output: Tensor) -> None:
        output.register_hook(keep_branch)

    with ExitStack() as hooks:
        for stream, seen in zip(streams, outputs, strict=True):
            for layer in _candidate_layers(stream):
                hooks.enter_context(layer.register_forward_hook(partial(record, seen)))
        for marker in markers:
            hooks.enter_context(marker.register_forward_hook(mark))
        # The input asks for a gradient because the parameters may be frozen.
        score = model(images.detach().clone().requires_grad_()).gather(1, targets.clone()[:, None]).sum()
    if all(_on_grid(output, images) is None for seen in outputs for output in seen):
        raise InputError(f"{type(model).__name__} has no feature map for Grad-CAM; give it an `evidence` method")

    maps = {}
    for branch, name in enumerate(markers[0].names if markers else ["Grad-CAM"]):  # noqa: B007 (`keep_branch` reads it)
        maps[name] = torch.stack([_last_map(seen, score, images) for seen in outputs]).sum(0).relu()
    return Evidence(maps)
