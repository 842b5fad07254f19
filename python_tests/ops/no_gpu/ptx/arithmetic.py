"""The instructions that each thread does by itself. Registers are held as 64 raw bits."""

import operator

import numpy as np

TYPES = {
    f"{kind}{bits}": np.dtype(f"{kind.replace('b', 'u').replace('s', 'i')}{bits // 8}")
    for kind in "bus"
    for bits in (8, 16, 32, 64)
}
TYPES |= {
    "pred": np.dtype(bool),
    "f16": np.dtype("f2"),
    "f32": np.dtype("f4"),
    "bf16": np.dtype("u2"),
    "tf32": np.dtype("u4"),
}


def size_of(kind):
    return TYPES[kind.removesuffix("x2")].itemsize * (2 if kind.endswith("x2") else 1)


def decode(raw, kind):
    """A register's values. Those of a packed kind, such as f32x2, alternate."""
    values = raw.astype(f"u{size_of(kind)}").view(TYPES[kind.removesuffix("x2")])
    if kind.startswith("bf16"):
        return (values.astype(np.uint32) << 16).view(np.float32)
    return (values & np.uint32(0xFFFFE000)).view(np.float32) if kind == "tf32" else values


def encode(values, kind):
    if kind.startswith("bf16"):
        bits = values.astype(np.float32).view(np.uint32)
        values = np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    if kind == "tf32":  # ties away from zero
        values = np.where(np.isnan(values), 0x7FFFFFFF, values.view(np.uint32) + 0x1000) & np.uint32(0xFFFFE000)
    values = values.astype(TYPES[kind.removesuffix("x2")])
    return (values if values.dtype.kind == "i" and "x2" not in kind else values.view(f"u{size_of(kind)}")).astype(
        np.uint64
    )


def _widened(a):
    return a.astype(np.float64 if a.dtype.kind == "f" else f"{a.dtype.kind}8")


def _high_product(a, b):
    product = a.astype(object) * b.astype(object) if a.itemsize == 8 else _widened(a) * b
    return product >> 8 * a.itemsize


def _permute(a, b, selector):
    pool = (b.astype(np.uint64) << 32 | a).view(np.int8).reshape(-1, 8)
    nibbles = selector[:, None] >> np.arange(0, 16, 4) & 15
    chosen = np.take_along_axis(pool, nibbles & 7, 1)
    return np.where(nibbles & 8, chosen >> 7, chosen).view(np.uint32)[:, 0]


def _extract(a, start, length):
    spare = 8 * a.itemsize - length
    return (a >> start) << spare >> spare


def _insert(field, into, start, length):
    mask = ((1 << length) - 1) << start
    return into & ~mask | field << start & mask


OPERATIONS = {
    "abs": np.abs, "add": np.add, "and": np.bitwise_and, "bfe": _extract, "bfi": _insert, "ex2": np.exp2,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "fma": lambda a, b, c: _widened(a) * b + c, "mad": lambda a, b, c: a * b + c, "max": np.fmax, "min": np.fmin,
    "mov": np.copy, "mul": np.multiply, "neg": np.negative, "not": np.invert, "or": np.bitwise_or, "prmt": _permute,
    "rcp": np.reciprocal, "rem": np.fmod, "selp": lambda a, b, first: np.where(first, a, b), "shl": np.left_shift,
    "shr": np.right_shift, "sqrt": np.sqrt, "sub": np.subtract, "xor": np.bitwise_xor,
}  # fmt: skip
ROUNDINGS = {"rzi": np.trunc, "rni": np.rint, "rmi": np.floor, "rpi": np.ceil}
UNDERSTOOD = {"rn", "rna", "lo", "hi", "wide", "full", "approx", "ftz", *ROUNDINGS}


def _compare(test, a, b):
    unordered = (a != a) | (b != b)
    if test in ("nan", "num"):
        return unordered == (test == "nan")
    holds = getattr(operator, test[:2])(a, b)
    return holds | unordered if test.endswith("u") else holds & ~unordered


def _convert(modifiers, target, source, operands):
    values = np.stack([decode(raw, source) for raw in reversed(operands)], 1).ravel()  # the first goes on top
    if modifiers and modifiers[0] in ROUNDINGS:
        values = ROUNDINGS[modifiers[0]](values)
        if target[0] in "us":
            limits = np.iinfo(TYPES[target])
            values = np.nan_to_num(values.astype(np.float64)).clip(limits.min, limits.max)
    return encode(values, target)


def compute(name, modifiers, operands):
    """The raw result of an instruction on raw operands."""
    *modifiers, kind = modifiers
    if name == "setp":
        (test,) = modifiers
        return encode(_compare(test, *(decode(raw, kind) for raw in operands)), "pred")
    target = modifiers.pop() if name == "cvt" else kind
    assert UNDERSTOOD.issuperset(modifiers), f"{name} with {modifiers}"
    if name == "cvt":
        return _convert(modifiers, target, kind, operands)
    values = [decode(raw, kind) for raw in operands]
    if "wide" in modifiers:
        target = f"{kind[0]}{2 * int(kind[1:])}"
        values = [*map(_widened, values[:2]), *(decode(raw, target) for raw in operands[2:])]
    if name == "selp":
        values[2] = operands[2] != 0
    return encode(_high_product(*values) if "hi" in modifiers else OPERATIONS[name](*values), target)
