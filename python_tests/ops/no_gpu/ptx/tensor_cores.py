"""Matrices that lie in fragments across a warp's registers, or in shared memory. Axis 0 counts warps."""

import numpy as np

from .arithmetic import decode, size_of


def _fragments(registers, kind):
    """[warps, registers, 8, columns]: each register holds 8 rows, in which 4 threads have 32 bits each."""
    packed = kind if size_of(kind) == 4 else f"{kind}x2"
    return np.stack([decode(raw, packed).reshape(len(raw) // 32, 8, -1) for raw in registers], 1).astype(np.float64)


def left_factor(registers, kind):
    """[warps, 16, K]."""
    top_left, bottom_left, top_right, bottom_right = _fragments(registers, kind).swapaxes(0, 1)
    return np.block([[top_left, top_right], [bottom_left, bottom_right]])


def right_factor(registers, kind):
    """[warps, 8, K]."""
    return np.concatenate(_fragments(registers, kind).swapaxes(0, 1), 2)


def shared_factor(shared, threads, descriptors, first_row, rows, kind, transposed):
    """[warps, rows, K] from the swizzled tile that a `wgmma` descriptor names. `first_row` is for each warp."""
    item = size_of(kind)
    start, leading, stride = ((descriptors >> shift & 0x3FFF).astype(int)[:, None, None] * 16 for shift in (0, 16, 32))
    width = (16, 128, 64, 32)[int(descriptors[0] >> 62)]
    row, k = first_row[:, None, None] + np.arange(rows)[:, None], np.arange(32 // item)
    across, along = (k, row * item) if transposed else (row, k * item)
    if transposed and width == 16:
        leading, stride = stride, leading
    at = start + across // 8 * stride + across % 8 * width + along // width * leading + along % width
    at ^= (at >> 7 & width // 16 - 1) << 4
    raw = shared.load(threads.repeat(at[0].size), at.ravel(), item).view(f"u{item}")[:, 0]
    return decode(raw, kind).reshape(at.shape).astype(np.float64)


def multiply_add(left, right, totals):
    """The raw registers of `totals` + left @ rightᵀ, cut to float32 towards zero as tensor cores do."""
    product = (left @ right.swapaxes(1, 2)).reshape(len(left), 2, 8, -1, 4, 2)
    exact = product.transpose(3, 1, 5, 0, 2, 4).reshape(len(totals), -1) + [decode(raw, "f32") for raw in totals]
    rounded = exact.astype(np.float32)
    return (rounded.view(np.uint32) - (np.abs(rounded) > np.abs(exact))).astype(np.uint64)
