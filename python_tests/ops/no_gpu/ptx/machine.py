"""Parses a kernel and takes all of its threads through it together."""

import functools
import re
from typing import NamedTuple

import numpy as np

from . import tensor_cores
from .arithmetic import compute, decode, encode, size_of
from .memory import GlobalMemory, SharedMemory

UNDEFINED = 2**64 - 1  # NaN as every kind of float
WITHOUT_EFFECT = ("bar", "fence", "cp.async.commit", "cp.async.wait", "wgmma.fence", "wgmma.commit", "wgmma.wait")
COLLECTIVE = {"bar": 32, "shfl": 32, "redux": 32, "ldmatrix": 32, "stmatrix": 32, "mma": 32, "wgmma": 128}  # threads


class Instruction(NamedTuple):
    guard: str | None
    opcode: str
    operands: list  # each a name, a number or an address, or a list of them


@functools.cache
def parse(code):
    """The instructions, and where each label points."""
    body = re.sub(r"//.*", "", code[code.index(".entry") :]).partition("\n{")[2].partition(".section")[0]
    body = re.sub(r"^\s*(\.(loc|file|reg|pragma)\b.*|[{}]\s*)$", "", body, flags=re.MULTILINE)
    body = re.sub(r"\{\s*\.reg[^;]*;([^\n]*;)\s*\}", r"\1", body)
    instructions, labels = [], {}
    for label, guard, opcode, rest in re.findall(r"(\$\w+):|(?:@(!?%\w+)\s+)?([a-z][\w.:]*)([^;]*);", body):
        if label:
            labels[label] = len(instructions)
            continue
        parts = re.findall(r"\{.*?\}|[^,]+", re.sub(r"\s", "", rest))
        operands = [part[1:-1].split(",") if part[0] == "{" else part for part in parts]
        instructions.append(Instruction(guard or None, opcode.replace("::cta", ""), operands))
    return instructions, labels


def _constant(name):
    if name[0] == "%":
        assert "." not in name, f"no special register {name}"
        return UNDEFINED
    if "_param_" in name:  # its number serves as its address
        return int(name.rpartition("_")[2])
    return 0 if name == "global_smem" else int(re.sub("^0f", "0x", name).rstrip("U"), 0)


class Machine:
    """The methods named after instructions act on the threads in `active`."""

    def __init__(self, grid, block_size, shared_size, parameters, tensors):
        blocks = int(np.prod(grid))
        self.count = blocks * block_size
        self.parameters = np.array([int(value) % 2**64 for value in parameters], np.uint64)
        self.active = np.arange(self.count)
        block, thread = np.divmod(self.active.astype(np.uint64), block_size)
        self.registers = {"%tid.x": thread, "%ctaid.x": block % grid[0], "%ctaid.y": block // grid[0] % grid[1]}
        self.memories = {"global": GlobalMemory(tensors), "shared": SharedMemory(blocks, block_size, shared_size)}

    def read(self, name):
        if (register := self.registers.get(name)) is not None:
            return register[self.active]
        if name[0] == "[":
            base, _, offset = name[1:-1].partition("+")
            return self.read(base) + self.read(offset or "0")
        return np.full(len(self.active), _constant(name) % 2**64, np.uint64)

    def write(self, name, raw):
        if name not in self.registers:
            self.registers[name] = np.full(self.count, UNDEFINED, np.uint64)
        self.registers[name][self.active] = raw

    def _pack(self, names, item):
        """Registers as bytes [threads, len(names)·item]."""
        names = names if isinstance(names, list) else [names]
        return np.stack([self.read(name) for name in names], 1).astype(f"u{item}").view(np.uint8)

    def _unpack(self, names, data, signed=False):
        names = names if isinstance(names, list) else [names]
        values = np.ascontiguousarray(data).view(f"{'i' if signed else 'u'}{data.shape[1] // len(names)}")
        for name, column in zip(names, values.astype(np.uint64).T, strict=True):
            self.write(name, column)

    def execute(self, opcode, operands):
        name, *modifiers = opcode.split(".")
        if name == "mov" and any(isinstance(each, list) for each in operands):
            target, source = operands
            self._unpack(
                target, self._pack(source, size_of(modifiers[0]) // (len(source) if isinstance(source, list) else 1))
            )
        elif hasattr(self, name):
            getattr(self, name)(modifiers, *operands)
        else:
            results = compute(name, modifiers, [self.read(each) for each in operands[1:]])
            targets = operands[0].split("|")  # a comparison of packed pairs sets two predicates
            for target, raw in zip(targets, results.reshape(len(self.active), -1).T, strict=True):
                self.write(target, raw)

    def ld(self, modifiers, targets, address):
        if modifiers[0] == "param":
            value = self.parameters[self.read(address)]
            return self.write(targets, encode(decode(value, modifiers[-1]), modifiers[-1]))
        size = size_of(modifiers[-1]) * (len(targets) if isinstance(targets, list) else 1)
        data = self.memories[modifiers[0]].load(self.active, self.read(address), size)
        return self._unpack(targets, data, signed=modifiers[-1][0] == "s")

    def st(self, modifiers, address, sources):
        self.memories[modifiers[0]].store(self.active, self.read(address), self._pack(sources, size_of(modifiers[-1])))

    def cp(self, modifiers, target, source, size, given):
        """Bytes that are not given are zero."""
        size, given = int(size, 0), decode(self.read(given), "u32")
        data, whole = np.zeros((len(self.active), size), np.uint8), given == size
        assert (whole | (given == 0)).all()
        if whole.any():
            data[whole] = self.memories["global"].load(self.active[whole], self.read(source)[whole], size)
        self.memories["shared"].store(self.active, self.read(target), data)

    def shfl(self, modifiers, target, source, lanes, clamp, members):
        assert clamp == "31"
        place, lanes = np.arange(len(self.active)), (self.read(lanes) % 32).astype(int)
        self.write(target, self.read(source)[{"bfly": place ^ lanes, "idx": place & ~31 | lanes}[modifiers[1]]])

    def redux(self, modifiers, target, source, members):
        assert (decode(self.read(members), "s32") == -1).all()
        reduce = {"max": np.fmax, "min": np.fmin, "add": np.add}[modifiers[1]].reduce
        values = reduce(decode(self.read(source), modifiers[2]).reshape(-1, 32), 1)
        self.write(target, encode(values.repeat(32), modifiers[2]))

    def _matrix_rows(self, address, matrices):
        """A warp's first 8 threads name the first 8×8 matrix's rows, and so on."""
        names_a_row = self.active % 32 < 8 * matrices
        return self.active[names_a_row], self.read(address)[names_a_row]

    def ldmatrix(self, modifiers, targets, address):
        rows = self.memories["shared"].load(*self._matrix_rows(address, len(targets)), 16)
        matrices = rows.view(np.uint16).reshape(-1, len(targets), 8, 8)
        matrices = matrices.swapaxes(2, 3) if "trans" in modifiers else matrices
        by_thread = matrices.reshape(-1, len(targets), 32, 2).swapaxes(1, 2).reshape(len(self.active), -1)
        self._unpack(targets, np.ascontiguousarray(by_thread).view(np.uint8))

    def stmatrix(self, modifiers, address, sources):
        by_thread = self._pack(sources, 4).view(np.uint16).reshape(-1, 32, len(sources), 2)
        matrices = by_thread.swapaxes(1, 2).reshape(-1, 8, 8)
        rows = np.ascontiguousarray(matrices.swapaxes(1, 2) if "trans" in modifiers else matrices).reshape(-1, 8)
        self.memories["shared"].store(*self._matrix_rows(address, len(sources)), rows.view(np.uint8))

    def _accumulate(self, targets, left, right, totals):
        for name, raw in zip(targets, tensor_cores.multiply_add(left, right, totals), strict=True):
            self.write(name, raw)

    def mma(self, modifiers, targets, *operands):
        left, right, totals = ([self.read(name) for name in names] for names in operands)
        kind = modifiers[-2]
        self._accumulate(targets, tensor_cores.left_factor(left, kind), tensor_cores.right_factor(right, kind), totals)

    def wgmma(self, modifiers, targets, left, right, adds, *flags):
        assert flags[:2] == ("1", "1")  # no factor is negated
        kind, warps, transposed = modifiers[-1], self.active[::32], [flag == "1" for flag in ("0", "0", *flags[2:])]

        def factor(descriptor, first_row, rows, transposed):
            shared, descriptors = self.memories["shared"], self.read(descriptor)[::32]
            return tensor_cores.shared_factor(shared, warps, descriptors, first_row, rows, kind, transposed)

        if isinstance(left, list):
            left = tensor_cores.left_factor([self.read(name) for name in left], kind)
        else:
            left = factor(left, warps // 32 % 4 * 16, 16, transposed[-2])
        totals = [self.read(name) * (self.read(adds) != 0) for name in targets]
        self._accumulate(targets, left, factor(right, 0 * warps, 2 * len(targets), transposed[-1]), totals)


def run(code, grid, block_size, shared_size, parameters, tensors):
    """Threads that branch apart go on in groups, the earliest first, and join again where they meet."""
    instructions, labels = parse(code)
    machine = Machine(grid, block_size, shared_size, parameters, tensors)
    waiting = {0: machine.active}

    def can_go(place):
        opcode = instructions[place].opcode
        together = block_size if opcode == "bar.sync" else COLLECTIVE.get(opcode.partition(".")[0])
        return not together or not (np.bincount(waiting[place] // together) % together).any()

    def send(place, threads):
        if len(threads):
            waiting[place] = np.union1d(waiting[place], threads) if place in waiting else threads

    while waiting:
        place = min(filter(can_go, waiting))  # raises on a deadlock
        guard, opcode, operands = instructions[place]
        threads = machine.active = waiting.pop(place)
        taken = (machine.read(guard.lstrip("!")) != 0) != (guard[0] == "!") if guard else np.full(len(threads), True)
        machine.active = threads[taken]
        if opcode.startswith(("bra", "ret")):
            threads = threads[~taken]
            if operands:
                send(labels[operands[0]], machine.active)
        elif len(machine.active) and not opcode.startswith(WITHOUT_EFFECT):
            machine.execute(opcode, operands)
        send(place + 1, threads)
