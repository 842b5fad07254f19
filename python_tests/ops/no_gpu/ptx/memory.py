"""Global and shared memory. Each access is of `size` bytes, by several threads at once."""

import ctypes

import numpy as np

NOBODY, MANY = -1, -2


def _bytes_at(addresses, size, limit):
    addresses = addresses.astype(np.int64)
    if addresses.size and (addresses.min() < 0 or addresses.max() + size > limit):
        raise IndexError("access out of bounds")
    return addresses[:, None] + np.arange(size)


def check_alignment(addresses, size):
    if (addresses % size).any():
        raise IndexError(f"misaligned access of {size} bytes")


class Region:
    """The memory from a tensor's first element to its last, and which thread has read or written each byte."""

    def __init__(self, tensor):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self.start, self.size = tensor.data_ptr(), (last + 1) * tensor.element_size()
        self.content = np.ctypeslib.as_array((ctypes.c_uint8 * self.size).from_address(self.start))
        self.readers, self.writers = np.full((2, self.size), NOBODY, np.int32)


class GlobalMemory:
    """No barrier excuses a race: within a launch, a byte that one thread writes belongs to that thread alone."""

    def __init__(self, tensors):
        self.regions = [Region(tensor) for tensor in tensors if tensor.numel()]

    def _find(self, addresses, size):
        check_alignment(addresses, size)
        low, high = int(addresses.min()), int(addresses.max()) + size
        for region in self.regions:
            if region.start <= low and high <= region.start + region.size:
                return region, _bytes_at(addresses - region.start, size, region.size)
        raise IndexError("access out of bounds")

    @staticmethod
    def _require_own(users, threads):
        if ((users != NOBODY) & (users != threads[:, None])).any():
            raise RuntimeError("threads race for global memory")

    def load(self, threads, addresses, size):
        region, at = self._find(addresses, size)
        self._require_own(region.writers[at], threads)
        earlier, region.readers[at] = region.readers[at], threads[:, None]
        shared = (region.readers[at] != threads[:, None]) | ((earlier != NOBODY) & (earlier != threads[:, None]))
        region.readers[at[shared]] = MANY
        return region.content[at]

    def store(self, threads, addresses, data):
        region, at = self._find(addresses, data.shape[1])
        self._require_own(region.readers[at], threads)
        self._require_own(region.writers[at], threads)
        region.writers[at], region.content[at] = threads[:, None], data
        self._require_own(region.writers[at], threads)


class SharedMemory:
    """Each block's own. It starts as NaN."""

    def __init__(self, blocks, block_size, size):
        self.block_size, self.content = block_size, np.full((blocks, size), 0xFF, np.uint8)

    def _find(self, threads, addresses, size):
        check_alignment(addresses, size)
        return threads[:, None] // self.block_size, _bytes_at(addresses.astype(np.uint32), size, self.content.shape[1])

    def load(self, threads, addresses, size):
        return self.content[self._find(threads, addresses, size)]

    def store(self, threads, addresses, data):
        self.content[self._find(threads, addresses, data.shape[1])] = data
