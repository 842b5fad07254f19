"""A convolution and the BatchNorm, gate, residual and activation after it, by the fastest route that is exact."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import EcaModule, SEModule
from torch import Tensor, nn

from fgvc_fast import ops
from fgvc_fast.nn.attention import ECA
from fgvc_fast.ops._layout import is_channels_last

MIN_GROUP_WIDTH = 16  # oneDNN's kernels for narrower groups leave most of each vector empty
MIN_PRODUCT_WIDTH = 256  # from here up, a bfloat16 1×1 convolution finds its weight's gradient sooner as a product

# Whether oneDNN can apply a bias and a residual while it writes a convolution's result, by dtype.
_CAN_FOLD = (
    {torch.float32: True, torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported()}
    if torch.backends.mkldnn.is_available()
    else {}
)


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


def _widened(conv: nn.Conv2d, weight: Tensor) -> tuple[Tensor, int]:
    """The weight and group count of the same convolution, with narrow groups merged into block-diagonal ones."""
    width = weight.shape[1]
    merged = MIN_GROUP_WIDTH // width
    if width == 1 or merged < 2 or conv.groups % merged:
        return weight, conv.groups
    blocks = weight.unflatten(0, (conv.groups // merged, merged, -1))[:, :, :, None]  # [G', merged, out, 1, in, kh, kw]
    diagonal = torch.eye(merged, dtype=weight.dtype, device=weight.device).view(merged, 1, merged, 1, 1, 1)
    return (blocks * diagonal).flatten(0, 2).flatten(1, 2), conv.groups // merged


def _is_cpu_conv(conv: Any, x: Tensor) -> bool:
    return x.is_cpu and is_plain(conv, nn.Conv2d) and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)


def _cpu_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype


def _convolve(conv: Any, x: Tensor) -> Tensor:
    if not _is_cpu_conv(conv, x):
        return conv(x)
    weight, groups = _widened(conv, conv.weight)
    pointwise = (conv.kernel_size, conv.stride, conv.padding, groups) == ((1, 1), (1, 1), (0, 0), 1)
    if (
        pointwise
        and min(weight.shape[:2]) >= MIN_PRODUCT_WIDTH
        and is_channels_last(x)
        and _cpu_dtype(x) is torch.bfloat16
    ):
        return F.linear(x.permute(0, 2, 3, 1), weight.flatten(1), conv.bias).permute(0, 3, 1, 2)
    return F.conv2d(x, weight, conv.bias, conv.stride, conv.padding, conv.dilation, groups)


def _folded(conv: Any, norm: Any, x: Tensor, residual: Tensor | None) -> Tensor:
    """Inference in one pass. Folding costs about as much as autocast's copy of the weight, so nothing is kept."""
    dtype = _cpu_dtype(x)
    scale = norm.weight.float() * torch.rsqrt(norm.running_var.float() + norm.eps)
    bias = norm.bias - scale * (norm.running_mean if conv.bias is None else norm.running_mean - conv.bias)
    weight, groups = _widened(conv, (conv.weight * scale[:, None, None, None]).to(dtype))
    x = x.to(dtype)
    arguments = (weight, bias.to(dtype), conv.padding, conv.stride, conv.dilation, groups)
    if residual is None or residual.shape[2:] == (1, 1):  # torch 2.11 cannot fuse a residual of one position
        out = torch.ops.mkldnn._convolution_pointwise.default(x, *arguments, "none", [], "")
        return out if residual is None else out.add_(residual)
    residual = residual.to(dtype, memory_format=torch.channels_last)
    return torch.ops.mkldnn._convolution_pointwise.binary(x, residual, *arguments, "add", None, None, [], None)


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
        x, relu = norm(_convolve(conv, x)), False
        x = x if attention is None else attention(x)
        x = x if residual is None else x + residual
    elif inferring and gate is None and _is_cpu_conv(conv, x) and is_channels_last(x) and _CAN_FOLD.get(_cpu_dtype(x)):
        x, relu = _folded(conv, norm, x, residual), False  # oneDNN's own ReLU would turn NaN into 0
    else:
        x = ops.fused_batch_norm(
            _convolve(conv, x),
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
