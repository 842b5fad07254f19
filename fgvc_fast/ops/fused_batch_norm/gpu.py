"""Early layers have few channels, so each reduction also splits the positions, into `partials` [B, SPLITS, 2, C]."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fgvc_fast.ops._registration import empty_float
from fgvc_fast.ops._tiles import (
    ALL_REGISTERS,
    cdiv,
    load_float,
    load_tile,
    map_offsets,
    map_tile,
    map_tiling,
    matrix_tile,
    not_below,
    power_of_two,
    split_index,
    store_tile,
    swept_tile,
)

PROGRAMS_PER_IMAGE = 64
# The tile of the kernels that see only sums. They take many images a step, as each step waits for its loads.
FINISH_CHANNELS, FINISH_ROWS = tl.constexpr(16), tl.constexpr(128)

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
def _store_partials(
    partials: tl.tensor, part: tl.tensor, c: tl.tensor, first: tl.tensor, second: tl.tensor, C: tl.constexpr
) -> Any:
    tl.store(partials + part * 2 * C + c, tl.sum(first, 1), mask=c < C)
    tl.store(partials + part * 2 * C + C + c, tl.sum(second, 1), mask=c < C)


@triton.jit
def _add_partials(
    partials: tl.tensor, b: tl.tensor, c: tl.tensor, batch: tl.tensor, C: tl.constexpr, SPLITS: tl.constexpr
) -> Any:
    """Both sums as tiles [images b, channels c], with zeros outside."""
    offsets, mask = matrix_tile(b, c, batch, C, SPLITS * 2 * C, 1)
    at = partials + offsets[:, None, :] + 2 * C * tl.arange(0, SPLITS)[None, :, None]
    return tl.sum(load_float(at, mask[:, None, :]), 1), tl.sum(load_float(at + C, mask[:, None, :]), 1)


@triton.jit
def _sum_deviations(
    x: tl.tensor, origins: tl.tensor, partials: tl.tensor, SPLITS: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    """An origin is one of a channel's own values. Deviations from it cancel nothing, however far the mean is from 0."""
    part, c = split_index(tl.program_id(0), C, BLOCK_C)
    image = part // SPLITS
    x += image * C * S
    origin = load_float(x + map_offsets(c, tl.full(c.shape, S // 2, tl.int32), C, S, CHANNELS_LAST), c < C)
    tl.store(origins + image * C + c, origin, mask=(c < C) & (part % SPLITS == 0))
    sums, squares = tl.zeros((BLOCK_C, BLOCK_S), tl.float32), tl.zeros((BLOCK_C, BLOCK_S), tl.float32)
    for start in range(0, S, SPLITS * BLOCK_S):
        s = start + (part % SPLITS).to(tl.int32) * BLOCK_S + tl.arange(0, BLOCK_S)
        offsets, mask = map_tile(c, s, C, S, CHANNELS_LAST)
        deviation = tl.where(mask, load_float(x + offsets, mask) - origin[:, None], 0.0)
        sums += deviation
        squares += deviation * deviation
    _store_partials(partials, part, c, sums, squares, C)


@triton.jit
def _image_moments(
    origins: tl.tensor, partials: tl.tensor, anchor: tl.tensor, b: tl.tensor, c: tl.tensor, batch: tl.tensor,
    positions: tl.tensor, C: tl.constexpr, SPLITS: tl.constexpr,
) -> Any:  # fmt: skip
    """Tiles [images b, channels c], with zeros beyond the batch: each image's mean less `anchor`, and its variance."""
    total, squares = _add_partials(partials, b, c, batch, C, SPLITS)
    mean = load_tile(origins, b, c, batch, C) - anchor[None, :] + total / positions
    return tl.where(b[:, None] < batch, mean, 0.0), not_below((squares - total * total / positions) / positions, 0.0)


@triton.jit(do_not_specialize=["batch"])
def _finish_statistics(
    origins: tl.tensor, partials: tl.tensor, weight: tl.tensor, bias: tl.tensor, running_mean: tl.tensor,
    running_var: tl.tensor, means: tl.tensor, maps_link: tl.tensor, sums_link: tl.tensor, offsets: tl.tensor,
    statistics: tl.tensor, batch: tl.tensor, positions: float, eps: float,
    GATED: tl.constexpr, SPLITS: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    IMAGES: tl.constexpr = FINISH_ROWS // SPLITS
    if tl.program_id(0) == 0:
        tl.store(maps_link, 0.0)
        tl.store(sums_link, 0.0)
    c = tl.program_id(0) * FINISH_CHANNELS + tl.arange(0, FINISH_CHANNELS)
    if running_mean is None:
        # Likewise, the images' means are measured from the first one's.
        first_total = _add_partials(partials, tl.arange(0, 1), c, batch, C, SPLITS)[0]
        anchor = load_float(origins + c, c < C) + tl.sum(first_total, 0) / positions
        sums, squares = tl.zeros((IMAGES, FINISH_CHANNELS), tl.float32), tl.zeros((IMAGES, FINISH_CHANNELS), tl.float32)
        for start in range(0, batch, IMAGES):
            b = start + tl.arange(0, IMAGES)
            step, within = _image_moments(origins, partials, anchor, b, c, batch, positions, C, SPLITS)
            sums += step
            squares += within + step * step
        centre, count = tl.sum(sums, 0) / batch, batch * positions
        mean, variance = anchor + centre, not_below(tl.sum(squares, 0) / batch - centre * centre, 0.0)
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
        for start in range(0, batch, IMAGES):
            b = start + tl.arange(0, IMAGES)
            offset = _image_moments(origins, partials, mean, b, c, batch, positions, C, SPLITS)[0]
            store_tile(offsets, b, c, batch, C, offset)
            store_tile(means, b, c, batch, C, offset * scale[None, :] + shift[None, :])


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
    batch: tl.tensor, SPLITS: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    IMAGES: tl.constexpr = FINISH_ROWS // SPLITS
    block, c = split_index(tl.program_id(0), C, FINISH_CHANNELS)
    b, plane = block * IMAGES + tl.arange(0, IMAGES), batch.to(tl.int64) * C
    plain, weighted = _add_partials(partials, b, c, batch, C, SPLITS)
    factor = tl.full(plain.shape, 1, tl.float32)
    if gate is not None:
        factor = load_tile(gate, b, c, batch, C)
        scale, bias = load_float(statistics + SCALE * C + c, c < C), load_float(statistics + BIAS * C + c, c < C)
        store_tile(grad_gate, b, c, batch, C, bias[None, :] * plain + scale[None, :] * weighted)
    store_tile(sums, b, c, batch, C, plain)
    store_tile(sums + plane, b, c, batch, C, weighted)
    store_tile(sums + 2 * plane, b, c, batch, C, factor)


@triton.jit(do_not_specialize=["batch"])
def _affine_gradients(
    sums: tl.tensor, grad_means: tl.tensor, offsets: tl.tensor, statistics: tl.tensor, grad_affine: tl.tensor,
    batch: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    IMAGES: tl.constexpr = FINISH_ROWS // 4
    c, plane = tl.program_id(0) * FINISH_CHANNELS + tl.arange(0, FINISH_CHANNELS), batch.to(tl.int64) * C
    of_scale, of_bias = tl.zeros((IMAGES, FINISH_CHANNELS), tl.float32), tl.zeros((IMAGES, FINISH_CHANNELS), tl.float32)
    for start in range(0, batch, IMAGES):
        b = start + tl.arange(0, IMAGES)
        factor = load_tile(sums + 2 * plane, b, c, batch, C)
        of_bias += factor * load_tile(sums, b, c, batch, C)
        of_scale += factor * load_tile(sums + plane, b, c, batch, C)
        if grad_means is not None:
            of_mean = load_tile(grad_means, b, c, batch, C)
            of_bias += of_mean
            of_scale += of_mean * load_tile(offsets, b, c, batch, C)
    tl.store(grad_affine + c, tl.sum(of_scale, 0) * load_float(statistics + INVERSE_STD * C + c, c < C), mask=c < C)
    tl.store(grad_affine + C + c, tl.sum(of_bias, 0), mask=c < C)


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
    batch, channels = x.shape[:2]
    grid, partials, constants = _reduction(x)
    origins = empty_float(x, batch, channels)
    if running_mean is None or gated:
        _sum_deviations[grid](x, origins, partials, **constants, **ALL_REGISTERS)
    _finish_statistics[(cdiv(channels, FINISH_CHANNELS.value),)](
        origins, partials, weight, bias, running_mean, running_var, means, maps_link, sums_link, offsets, statistics,
        batch, float(constants["S"]), eps, gated, constants["SPLITS"], channels,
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
    programs = cdiv(batch * constants["SPLITS"], FINISH_ROWS.value) * cdiv(channels, FINISH_CHANNELS.value)
    _finish_sums[(programs,)](partials, gate, statistics, sums, grad_gate, batch, constants["SPLITS"], channels)


def fused_batch_norm_spread(
    grad: Tensor, sums: Tensor, grad_means: Tensor | None, x: Tensor, offsets: Tensor, statistics: Tensor,
    training: bool, rectified: bool, grad_x: Tensor, grad_affine: Tensor,
) -> None:  # fmt: skip
    batch, channels = x.shape[:2]
    _affine_gradients[(cdiv(channels, FINISH_CHANNELS.value),)](
        sums, grad_means, offsets, statistics, grad_affine, batch, channels
    )
    tiling = map_tiling(x)
    _input_gradient[tiling.sweeping](
        grad, sums, grad_means, x, statistics, grad_affine, grad_x, batch, training, rectified, **tiling.constants
    )
