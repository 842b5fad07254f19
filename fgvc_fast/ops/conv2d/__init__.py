"""A convolution by the fastest route for its device, dtype and shape."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_fast.ops import _backend
from fgvc_fast.ops._checks import check_tensor
from fgvc_fast.ops._layout import dense, is_channels_last
from fgvc_fast.ops._registration import PLAIN_TYPES
from fgvc_fast.ops.conv2d import kernels, onednn

CHANNEL_MULTIPLE = 32
# The dtypes in which each build of our kernel has measured faster than oneDNN.
KERNEL_DTYPES = {"avx2": (torch.float32,), "avx512": (torch.float32,), "avx512_bf16": (torch.float32, torch.bfloat16)}

Pair = int | Sequence[int]


def has_kernel(dtype: torch.dtype) -> bool:
    return dtype in KERNEL_DTYPES.get(_backend.instruction_set, ())


def _is_usual(x: Any, weight: Tensor) -> bool:
    """Whether these are ordinary CPU tensors. Quantised weights and dispatch modes know only torch's ops."""
    if _backend.is_exported(x) or not (type(weight) in PLAIN_TYPES and x.is_cpu and weight.is_cpu):
        return False
    return torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack()


def _is_ours_to_route(x: Any, weight: Tensor) -> bool:
    """Malformed calls are not, so that torch explains what is wrong with them."""
    return _is_usual(x, weight) and x.ndim == weight.ndim == 4 and not _backend.takes_reference("conv2d", x, weight)


def _is_only_channels_last(x: Tensor) -> bool:
    """Contiguous maps of one pixel are channels-last too, but torch gives them a contiguous result."""
    return is_channels_last(x) and x.stride(3) != 1


def _dtype_of(tensor: Tensor) -> torch.dtype:
    casts = torch.is_autocast_enabled("cpu") and tensor.is_floating_point() and tensor.dtype is not torch.float64
    return torch.get_autocast_dtype("cpu") if casts else tensor.dtype


def _both(value: Pair | str) -> int:
    """The value that both axes share, or else −1."""
    first, second = value if isinstance(value, tuple | list) and len(value) == 2 else (value, value)
    return first if isinstance(first, int) and first == second else -1


def _movement(
    x: Tensor, weight: Tensor, strides: Pair = 1, paddings: Pair | str = 0, dilations: Pair = 1, groups: int = 1
) -> tuple[int, int, int] | None:
    """The stride, padding and dilation as our kernel takes them, if it suits the call."""
    stride, padding, dilation = _both(strides), _both(paddings), _both(dilations)
    outputs, inputs = weight.shape[:2]
    if groups != 1 or inputs != x.shape[1] or inputs % CHANNEL_MULTIPLE or outputs % CHANNEL_MULTIPLE:
        return None
    dtype = _dtype_of(x)
    if not has_kernel(dtype) or _dtype_of(weight) != dtype or not _is_only_channels_last(x):
        return None
    if min(stride, padding + 1, dilation) < 1 or min(kernels.result_shape(x, weight, stride, padding, dilation)) < 1:
        return None
    return stride, padding, dilation


def _cast(maps: Tensor, dtype: torch.dtype) -> Tensor:
    return dense(maps.to(dtype), channels_last=True)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`, which also serves as the reference and runs whatever our kernel does not.

    Our kernel takes channels-last maps on an x86 CPU, without groups, and with channel counts that are multiples of
    32. It computes 3×3 filters of stride and padding 1 by Winograd's method, which has two to three times the rounding
    error, and can turn infinity into NaN. Narrow groups are merged, so NaN and infinity reach neighbouring ones.
    """
    if _is_ours_to_route(input, weight) and _is_only_channels_last(input):
        usual_bias = bias is None or (bias.is_cpu and (bias.shape, bias.dtype) == (weight.shape[:1], weight.dtype))
        if usual_bias and (movement := _movement(input, weight, stride, padding, dilation, groups)):
            x, bias = _cast(input, _dtype_of(input)), None if bias is None else bias.contiguous()
            return kernels.conv2d_forward(x, dense(weight, channels_last=True), bias, *movement)
        weight, groups = onednn.widened(weight, groups)
    return F.conv2d(input, weight, bias, stride, padding, dilation, groups)


def linear(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear` for tokens [B, T, C], as a 1×1 convolution where our kernel would run it."""
    if _is_usual(tokens, weight):
        x, filters = tokens.unsqueeze(1).permute(0, 3, 1, 2), weight[:, :, None, None]
        if _is_ours_to_route(x, filters) and _movement(x, filters):
            return conv2d(x, filters, bias).permute(0, 2, 3, 1).squeeze(1)
    return F.linear(tokens, weight, bias)


def can_fold(conv: torch.nn.Conv2d, x: Tensor) -> bool:
    """Whether `folded` can run this layer."""
    usual = conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
    return (
        usual and _is_ours_to_route(x, conv.weight) and is_channels_last(x) and onednn.CAN_FOLD.get(_dtype_of(x), False)
    )


def folded(conv: torch.nn.Conv2d, norm: Any, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    """ReLU(norm(conv(x)) + residual) in one pass, for a BatchNorm in eval mode. It has no gradient."""
    x, weight = _cast(x, _dtype_of(x)), conv.weight
    residual = None if residual is None else _cast(residual, x.dtype)
    vectors = (conv.bias, norm.weight, norm.bias, norm.running_mean, norm.running_var)
    affine = [None if each is None else each.float().contiguous() for each in vectors]
    movement = _movement(x, weight, conv.stride, conv.padding, conv.dilation, conv.groups)
    if movement is None:
        out = onednn.folded(conv, x, affine, norm.eps, residual)
        return out.relu_() if relu else out
    if residual is not None:
        check_tensor("residual", residual, kernels.result_shape(x, weight, *movement), beside=x)
    return kernels.conv2d_folded(x, dense(weight, channels_last=True), *affine, norm.eps, residual, *movement, relu)
