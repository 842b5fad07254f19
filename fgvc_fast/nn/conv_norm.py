"""A convolution and the BatchNorm, gate, residual and activation after it, by the fastest route that is exact."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from timm.layers import EcaModule, SEModule
from torch import Tensor, nn

from fgvc_fast import ops
from fgvc_fast.nn.attention import ECA
from fgvc_fast.nn.conv import Conv2d, convolve
from fgvc_fast.ops.conv2d import can_fold, folded


def is_plain(module: nn.Module | None, kind: type) -> bool:
    """Whether the module is exactly of this kind and has no hooks, so that nothing can tell if it is not called."""
    if module is None or type(module) is not kind:
        return False
    return not (
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def _gate_of(attention: Any) -> Callable[[Tensor], Tensor] | None:
    """The function from channel means [B, C] to factors, if that is all there is to the layer."""
    if is_plain(attention, ECA):
        return attention.gate
    if is_plain(attention, EcaModule) and attention.conv2 is None:
        return lambda means: attention.gate(attention.conv(means[:, None].to(attention.conv.weight.dtype))).flatten(1)
    if is_plain(attention, SEModule) and not attention.add_maxpool:

        def excite(means: Tensor) -> Tensor:
            hidden = attention.bn(attention.fc1(means[:, :, None, None].to(attention.fc1.weight.dtype)))
            return attention.gate(attention.fc2(attention.act(hidden))).flatten(1)

        return excite
    return None


def _is_plain_conv(conv: nn.Module) -> bool:
    return is_plain(conv, nn.Conv2d) or is_plain(conv, Conv2d)


def run_layer(layer: Any, x: Tensor) -> Tensor:
    """layer(x), through `ops.conv2d` if it is a plain convolution. Its class stays torch's, which other tools match."""
    return convolve(layer, x) if _is_plain_conv(layer) else layer(x)


def _needs_gradient(layers: tuple[nn.Module, ...], *inputs: Tensor | None) -> bool:
    tensors = itertools.chain(inputs, *(layer.parameters() for layer in layers))
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def conv_norm(
    conv: Any,
    norm: Any,
    x: Tensor,
    *,
    attention: nn.Module | None = None,
    residual: Tensor | None = None,
    act: nn.Module | None = None,
) -> Tensor:
    """act(attention(norm(conv(x))) + residual), for any layers."""
    gate, relu = _gate_of(attention), is_plain(act, nn.ReLU)
    usual = is_plain(norm, nn.BatchNorm2d) and norm.affine and norm.track_running_stats and norm.momentum is not None
    inferring = not (norm.training or torch.compiler.is_compiling() or _needs_gradient((conv, norm), x, residual))

    if not usual or (attention is not None and gate is None):
        x, relu = norm(run_layer(conv, x)), False
        x = x if attention is None else attention(x)
        x = x if residual is None else x + residual
    elif inferring and gate is None and _is_plain_conv(conv) and can_fold(conv, x):
        x = folded(conv, norm, x, residual, relu)
    else:
        x = ops.fused_batch_norm(
            run_layer(conv, x),
            norm.weight,
            norm.bias,
            residual,
            running_mean=norm.running_mean,
            running_var=norm.running_var,
            training=norm.training,
            momentum=norm.momentum,
            eps=norm.eps,
            gate=gate,
            relu=relu,
        )
        if norm.training:
            norm.num_batches_tracked.add_(1)
    return x if act is None or relu else act(x)
