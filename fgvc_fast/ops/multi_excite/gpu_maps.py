"""The passes over the maps. `sigmoids` and `grad_mean` are [P, B, C]; `out` and `grad` are [B, P, C, ...]."""

import triton
import triton.language as tl

from fgvc_fast.ops._tiles import load_float, map_tile, split_index


@triton.jit
def squeeze(
    x: tl.tensor, mean: tl.tensor, peak: tl.tensor, peak_position: tl.tensor, FIND_PEAK: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    image, c = split_index(tl.program_id(0), C, BLOCK_C)
    sums = tl.zeros((BLOCK_C, BLOCK_S), tl.float32)
    peaks = tl.full((BLOCK_C, BLOCK_S), float("-inf"), tl.float32)
    positions = tl.zeros((BLOCK_C, BLOCK_S), tl.int32)
    for start in range(0, S, BLOCK_S):
        s = start + tl.arange(0, BLOCK_S)
        offsets, mask = map_tile(c, s, C, S, CHANNELS_LAST)
        tile = load_float(x + image * C * S + offsets, mask)
        sums += tile
        if FIND_PEAK:  # a NaN needs no care: it reaches every output of its image through the mean
            higher = mask & (tile > peaks)
            peaks, positions = tl.where(higher, tile, peaks), tl.where(higher, s[None, :], positions)
    tl.store(mean + image * C + c, tl.sum(sums, 1) / S, mask=c < C)
    if FIND_PEAK:
        best = tl.max(peaks, 1)
        tl.store(peak + image * C + c, best, mask=c < C)
        tl.store(peak_position + image * C + c, tl.min(tl.where(peaks == best[:, None], positions, S), 1), mask=c < C)


@triton.jit(do_not_specialize=["batch"])
def scale(
    x: tl.tensor, sigmoids: tl.tensor, out: tl.tensor,
    batch: tl.tensor, image_stride: tl.tensor, gate_stride: tl.tensor,
    P: tl.constexpr, COMPLEMENTARY: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    rest, s = split_index(tl.program_id(0), S, BLOCK_S)
    image, c = split_index(rest, C, BLOCK_C)
    offsets, mask = map_tile(c, s, C, S, CHANNELS_LAST)
    tile = load_float(x + image * C * S + offsets, mask)
    out += image * image_stride
    row = image
    for _ in range(P):
        sigmoid = load_float(sigmoids + row * C + c, c < C)[:, None]
        tl.store(out + offsets, sigmoid * tile, mask=mask)
        if COMPLEMENTARY:
            tile *= 1 - sigmoid
        out += gate_stride
        row += batch


@triton.jit
def correlate(
    grad: tl.tensor, x: tl.tensor, grad_effects: tl.tensor, image_stride: tl.tensor, gate_stride: tl.tensor,
    P: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    # The gates of one tile are neighbouring programs, so all but one find `x` in the cache.
    gate = (tl.program_id(0) % P).to(tl.int64)
    image, c = split_index(tl.program_id(0) // P, C, BLOCK_C)
    grad += image * image_stride + gate * gate_stride
    sums = tl.zeros((BLOCK_C, BLOCK_S), tl.float32)
    for start in range(0, S, BLOCK_S):
        offsets, mask = map_tile(c, start + tl.arange(0, BLOCK_S), C, S, CHANNELS_LAST)
        sums += load_float(grad + offsets, mask) * load_float(x + image * C * S + offsets, mask)
    tl.store(grad_effects + (image * P + gate) * C + c, tl.sum(sums, 1), mask=c < C)


@triton.jit(do_not_specialize=["batch"])
def spread(
    grad: tl.tensor, sigmoids: tl.tensor, grad_mean: tl.tensor, peak_position: tl.tensor, grad_x: tl.tensor,
    batch: tl.tensor, image_stride: tl.tensor, gate_stride: tl.tensor,
    P: tl.constexpr, COMPLEMENTARY: tl.constexpr, POOL: tl.constexpr,
    C: tl.constexpr, S: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    rest, s = split_index(tl.program_id(0), S, BLOCK_S)
    image, c = split_index(rest, C, BLOCK_C)
    offsets, mask = map_tile(c, s, C, S, CHANNELS_LAST)
    tile = tl.zeros((BLOCK_C, BLOCK_S), tl.float32)
    of_mean = tl.zeros((BLOCK_C,), tl.float32)
    of_pooled = tl.zeros((BLOCK_C,), tl.float32)
    left = tl.full((BLOCK_C,), 1, tl.float32)
    grad += image * image_stride
    row = image
    for _ in range(P):
        sigmoid = load_float(sigmoids + row * C + c, c < C)
        of_mean += load_float(grad_mean + row * C + c, c < C)
        if POOL == "none":
            tile += (left * sigmoid)[:, None] * load_float(grad + offsets, mask)
        else:
            of_pooled += left * sigmoid * load_float(grad + c, c < C)
        if COMPLEMENTARY:
            left *= 1 - sigmoid
        grad += gate_stride
        row += batch
    if POOL == "avg":
        of_mean += of_pooled
    if POOL == "max":
        position = tl.load(peak_position + image * C + c, mask=c < C, other=0)
        tile = tl.where(position[:, None] == s[None, :], of_pooled[:, None], 0.0)
    tl.store(grad_x + image * C * S + offsets, tile + (of_mean / S)[:, None], mask=mask)
