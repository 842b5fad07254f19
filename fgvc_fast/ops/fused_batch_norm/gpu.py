"""Early layers have few channels, so each reduction also splits the positions, into `partials` [B, SPLITS, 2, C]."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fgvc_fast.ops._registration import empty_float
from fgvc_fast.ops._tiles import (
    cdiv,
    load_float,
    map_offsets,
    map_tile,
    map_tiling,
    not_below,
    power_of_two,
    split_index,
    swept_tile,
)

PROGRAMS_PER_IMAGE = 64
FINISH_BLOCK = 32  # channels for each program of the kernels that see only sums

MEAN, UNBIASED_VARIANCE, INVERSE_STD, SCALE, BIAS = (tl.constexpr(row) for row in range(5))


@triton.jit
def _line(statistics: tl.tensor, gate: tl.tensor, image: tl.tensor, c: tl.tensor, C: tl.constexpr) -> Any:
    """Columns such that the gated, normalised map is (x − mean)·slope + shift."""
    slope, shift = load_float(statistics + SCALE * C + c, c < C), load_float(statistics + BIAS * C + c, c < C)
    if gate is not None:
        factor = load_float(gate + image * C + c, c < C)
        slope, shift = factor * slope, factor * shift
    return load_float(statistics + MEAN * C + c, c < C)[:, None], slope[:, None], shift[:, None]


@triton.jit
def _origin(
    x: tl.tensor, image: tl.tensor, c: tl.tensor, C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr
) -> Any:
    """One of each channel's own values. Deviations from it cancel nothing, however far the mean is from zero."""
    middle = tl.full(c.shape, S // 2, tl.int32)
    return load_float(x + image * C * S + map_offsets(c, middle, C, S, CHANNELS_LAST), c < C)


@triton.jit
def _store_partials(
    partials: tl.tensor, part: tl.tensor, c: tl.tensor, first: tl.tensor, second: tl.tensor, C: tl.constexpr
) -> Any:
    tl.store(partials + part * 2 * C + c, tl.sum(first, 1), mask=c < C)
    tl.store(partials + part * 2 * C + C + c, tl.sum(second, 1), mask=c < C)


@triton.jit
def _add_partials(partials: tl.tensor, image: tl.tensor, c: tl.tensor, C: tl.constexpr, SPLITS: tl.constexpr) -> Any:
    at = partials + (image * SPLITS + tl.arange(0, SPLITS)[:, None]) * 2 * C + c[None, :]
    return tl.sum(load_float(at, c[None, :] < C), 0), tl.sum(load_float(at + C, c[None, :] < C), 0)


@triton.jit
def _sum_deviations(
    x: tl.tensor, partials: tl.tensor, SPLITS: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    part, c = split_index(tl.program_id(0), C, BLOCK_C)
    image = part // SPLITS
    origin = _origin(x, image, c, C, S, CHANNELS_LAST)[:, None]
    sums, squares = tl.zeros((BLOCK_C, BLOCK_S), tl.float32), tl.zeros((BLOCK_C, BLOCK_S), tl.float32)
    for start in range(0, S, SPLITS * BLOCK_S):
        s = start + (part % SPLITS).to(tl.int32) * BLOCK_S + tl.arange(0, BLOCK_S)
        offsets, mask = map_tile(c, s, C, S, CHANNELS_LAST)
        deviation = tl.where(mask, load_float(x + image * C * S + offsets, mask) - origin, 0.0)
        sums += deviation
        squares += deviation * deviation
    _store_partials(partials, part, c, sums, squares, C)


@triton.jit(do_not_specialize=["batch"])
def _finish_statistics(
    x: tl.tensor, partials: tl.tensor, weight: tl.tensor, bias: tl.tensor, running_mean: tl.tensor,
    running_var: tl.tensor, means: tl.tensor, maps_link: tl.tensor, sums_link: tl.tensor, offsets: tl.tensor,
    statistics: tl.tensor, batch: tl.tensor, eps: float, GATED: tl.constexpr, SPLITS: tl.constexpr, C: tl.constexpr,
    S: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(0) == 0:
        tl.store(maps_link, 0.0)
        tl.store(sums_link, 0.0)
    first_image, c = split_index(tl.program_id(0), C, BLOCK)  # 0, in 64 bits
    image = first_image
    if running_mean is None:
        # Welford's update over the images' means, measured from the first image's origin.
        origin = _origin(x, image, c, C, S, CHANNELS_LAST)
        centre, spread = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        while image < batch:
            total, squares = _add_partials(partials, image, c, C, SPLITS)
            step = _origin(x, image, c, C, S, CHANNELS_LAST) - origin + total / S - centre
            image += 1
            share = 1 / image.to(tl.float32)
            centre += step * share
            within = (squares - total * total / S) / S
            spread += tl.where(within < 0, 0.0, within) + step * step * (1 - share)
        count = batch.to(tl.float32) * S
        mean, variance = origin + centre, spread / batch
        unbiased = variance * (count / (count - 1))
    else:
        mean, variance = load_float(running_mean + c, c < C), load_float(running_var + c, c < C)
        unbiased = variance
    inverse_std = 1 / tl.sqrt(variance + eps)
    scale, shift = load_float(weight + c, c < C) * inverse_std, load_float(bias + c, c < C)
    tl.store(statistics + MEAN * C + c, mean, mask=c < C)
    tl.store(statistics + UNBIASED_VARIANCE * C + c, unbiased, mask=c < C)
    tl.store(statistics + INVERSE_STD * C + c, inverse_std, mask=c < C)
    tl.store(statistics + SCALE * C + c, scale, mask=c < C)
    tl.store(statistics + BIAS * C + c, shift, mask=c < C)
    if GATED:
        image = first_image
        while image < batch:
            total, _ = _add_partials(partials, image, c, C, SPLITS)
            offset = _origin(x, image, c, C, S, CHANNELS_LAST) - mean + total / S
            tl.store(offsets + image * C + c, offset, mask=c < C)
            tl.store(means + image * C + c, offset * scale + shift, mask=c < C)
            image += 1


@triton.jit
def _scale_and_add(
    x: tl.tensor, statistics: tl.tensor, gate: tl.tensor, residual: tl.tensor, out: tl.tensor, RELU: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    image, c, at, mask = swept_tile(C, S, CHANNELS_LAST, BLOCK_C, BLOCK_S)
    mean, slope, shift = _line(statistics, gate, image, c, C)
    value = tl.fma(load_float(x + at, mask) - mean, slope, shift)
    if residual is not None:
        value += load_float(residual + at, mask)
    tl.store(out + at, not_below(value, 0.0) if RELU else value, mask=mask)


@triton.jit
def _sum_gradients(
    grad: tl.tensor, x: tl.tensor, out: tl.tensor, gate: tl.tensor, statistics: tl.tensor, masked: tl.tensor,
    partials: tl.tensor, RECTIFIED: tl.constexpr, SPLITS: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    part, c = split_index(tl.program_id(0), C, BLOCK_C)
    image = part // SPLITS
    mean, slope, shift = _line(statistics, gate, image, c, C)
    plain, weighted = tl.zeros((BLOCK_C, BLOCK_S), tl.float32), tl.zeros((BLOCK_C, BLOCK_S), tl.float32)
    for start in range(0, S, SPLITS * BLOCK_S):
        s = start + (part % SPLITS).to(tl.int32) * BLOCK_S + tl.arange(0, BLOCK_S)
        offsets, mask = map_tile(c, s, C, S, CHANNELS_LAST)
        at = image * C * S + offsets
        g, centred = load_float(grad + at, mask), load_float(x + at, mask) - mean
        if out is not None:
            g = tl.where(load_float(out + at, mask) <= 0, 0.0, g)
            tl.store(masked + at, g, mask=mask)
        if RECTIFIED:
            g = tl.where(tl.fma(centred, slope, shift) <= 0, 0.0, g)
        plain += g
        weighted += g * centred
    _store_partials(partials, part, c, plain, weighted, C)


@triton.jit(do_not_specialize=["batch"])
def _finish_sums(
    partials: tl.tensor, gate: tl.tensor, statistics: tl.tensor, sums: tl.tensor, grad_gate: tl.tensor,
    batch: tl.tensor, SPLITS: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    image, c = split_index(tl.program_id(0), C, BLOCK)
    plain, weighted = _add_partials(partials, image, c, C, SPLITS)
    factor = tl.full((BLOCK,), 1, tl.float32)
    if gate is not None:
        factor = load_float(gate + image * C + c, c < C)
        scale, bias = load_float(statistics + SCALE * C + c, c < C), load_float(statistics + BIAS * C + c, c < C)
        tl.store(grad_gate + image * C + c, bias * plain + scale * weighted, mask=c < C)
    tl.store(sums + image * C + c, plain, mask=c < C)
    tl.store(sums + (image + batch) * C + c, weighted, mask=c < C)
    tl.store(sums + (image + batch + batch) * C + c, factor, mask=c < C)


@triton.jit(do_not_specialize=["batch"])
def _affine_gradients(
    sums: tl.tensor, grad_means: tl.tensor, offsets: tl.tensor, statistics: tl.tensor, grad_affine: tl.tensor,
    batch: tl.tensor, C: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    image, c = split_index(tl.program_id(0), C, BLOCK)
    grad_scale, grad_bias = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    while image < batch:
        factor = load_float(sums + (image + batch + batch) * C + c, c < C)
        grad_bias += factor * load_float(sums + image * C + c, c < C)
        grad_scale += factor * load_float(sums + (image + batch) * C + c, c < C)
        if grad_means is not None:
            of_mean = load_float(grad_means + image * C + c, c < C)
            grad_bias += of_mean
            grad_scale += of_mean * load_float(offsets + image * C + c, c < C)
        image += 1
    tl.store(grad_affine + c, grad_scale * load_float(statistics + INVERSE_STD * C + c, c < C), mask=c < C)
    tl.store(grad_affine + C + c, grad_bias, mask=c < C)


@triton.jit(do_not_specialize=["batch"])
def _input_gradient(
    grad: tl.tensor, sums: tl.tensor, grad_means: tl.tensor, x: tl.tensor, statistics: tl.tensor,
    grad_affine: tl.tensor, grad_x: tl.tensor, batch: tl.tensor, TRAINING: tl.constexpr, RECTIFIED: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    image, c, at, mask = swept_tile(C, S, CHANNELS_LAST, BLOCK_C, BLOCK_S)
    mean, slope, shift = _line(statistics, sums + 2 * batch.to(tl.int64) * C, image, c, C)
    g, centred = load_float(grad + at, mask), load_float(x + at, mask) - mean
    if RECTIFIED:
        g = tl.where(tl.fma(centred, slope, shift) <= 0, 0.0, g)
    result = g * slope
    scale = load_float(statistics + SCALE * C + c, c < C)
    if grad_means is not None:
        result += (scale * load_float(grad_means + image * C + c, c < C) / S)[:, None]
    if TRAINING:
        share = scale / (batch.to(tl.float32) * S)
        tilt = share * load_float(grad_affine + c, c < C) * load_float(statistics + INVERSE_STD * C + c, c < C)
        result -= centred * tilt[:, None] + (share * load_float(grad_affine + C + c, c < C))[:, None]
    tl.store(grad_x + at, result, mask=mask)


def _reduction(x: Tensor) -> tuple[tuple[int], Tensor, dict[str, Any]]:
    """The grid, the partial sums and the constants of a reduction over `x`."""
    tiling = map_tiling(x)
    constants = tiling.constants
    blocks, tiles = cdiv(constants["C"], constants["BLOCK_C"]), cdiv(constants["S"], constants["BLOCK_S"])
    splits = power_of_two(min(cdiv(PROGRAMS_PER_IMAGE, blocks), tiles))
    partials = empty_float(x, len(x), splits, 2, constants["C"])
    return (tiling.reducing[0] * splits,), partials, constants | {"SPLITS": splits}


def fused_batch_norm_squeeze(
    x: Tensor, weight: Tensor, bias: Tensor, running_mean: Tensor | None, running_var: Tensor | None, eps: float,
    gated: bool, rectified: bool, means: Tensor, maps_link: Tensor, sums_link: Tensor, offsets: Tensor,
    statistics: Tensor,
) -> None:  # fmt: skip
    grid, partials, constants = _reduction(x)
    if running_mean is None or gated:
        _sum_deviations[grid](x, partials, **constants)
    _finish_statistics[(cdiv(x.shape[1], FINISH_BLOCK),)](
        x, partials, weight, bias, running_mean, running_var, means, maps_link, sums_link, offsets, statistics, len(x),
        eps, gated, *(constants[name] for name in ("SPLITS", "C", "S", "CHANNELS_LAST")), FINISH_BLOCK,
    )  # fmt: skip


def fused_batch_norm_scale(
    maps_link: Tensor, sums_link: Tensor, gate: Tensor | None, residual: Tensor | None, x: Tensor, statistics: Tensor,
    relu: bool, out: Tensor,
) -> None:  # fmt: skip
    tiling = map_tiling(x)
    _scale_and_add[tiling.sweeping](x, statistics, gate, residual, out, relu, **tiling.constants)


def fused_batch_norm_reduce(
    grad: Tensor, x: Tensor, out: Tensor | None, gate: Tensor | None, statistics: Tensor, rectified: bool,
    sums: Tensor, grad_gate: Tensor, masked: Tensor,
) -> None:  # fmt: skip
    batch, channels = x.shape[:2]
    grid, partials, constants = _reduction(x)
    _sum_gradients[grid](grad, x, out, gate, statistics, masked, partials, rectified, **constants)
    _finish_sums[(batch * cdiv(channels, FINISH_BLOCK),)](
        partials, gate, statistics, sums, grad_gate, batch, constants["SPLITS"], channels, FINISH_BLOCK
    )


def fused_batch_norm_spread(
    grad: Tensor, sums: Tensor, grad_means: Tensor | None, x: Tensor, offsets: Tensor, statistics: Tensor,
    training: bool, rectified: bool, grad_x: Tensor, grad_affine: Tensor,
) -> None:  # fmt: skip
    batch, channels = x.shape[:2]
    _affine_gradients[(cdiv(channels, FINISH_BLOCK),)](
        sums, grad_means, offsets, statistics, grad_affine, batch, channels, FINISH_BLOCK
    )
    tiling = map_tiling(x)
    _input_gradient[tiling.sweeping](
        grad, sums, grad_means, x, statistics, grad_affine, grad_x, batch, training, rectified, **tiling.constants
    )
