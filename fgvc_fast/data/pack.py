"""The cache's file format: RGB pictures end to end, then a record for each, then a footer."""

import mmap
import os
import struct
from collections.abc import Iterable, Sequence
from typing import IO

import numpy as np
from numpy.typing import NDArray

FORMAT_VERSION = 1
MAGIC = b"fgvcpack"
KEY_BYTES = 16
RECORD = np.dtype([("key", f"V{KEY_BYTES}"), ("height", "<i8"), ("width", "<i8")])
FOOTER = struct.Struct("<8sQQ")  # MAGIC, FORMAT_VERSION, the number of pictures

Picture = NDArray[np.uint8]  # [height, width, 3]


class DamagedPack(ValueError):
    """The file is not a whole pack of this format version."""


def write_pack(file: IO[bytes], keys: Sequence[bytes], pictures: Iterable[Picture]) -> None:
    """Uses plain writes, which fail with an error on a full disk, where a write to a map would kill the process."""
    records = np.empty(len(keys), RECORD)
    for index, (key, picture) in enumerate(zip(keys, pictures, strict=True)):
        records[index] = key, *picture.shape[:2]
        file.write(picture.data)
    file.write(records.tobytes() + FOOTER.pack(MAGIC, FORMAT_VERSION, len(keys)))
    file.flush()


class Pack:
    """A pack, mapped read-only. It outlives the closing and the removal of its file.

    Attributes:
        pixels: [N, 3], all pictures' rows.
        shapes: [pictures, 2], heights and widths.
        starts: Where in `pixels` each picture begins, and then N.
        keys: What each picture was made from.
    """

    def __init__(self, file: IO[bytes]) -> None:
        footer_at = os.fstat(file.fileno()).st_size - FOOTER.size
        if footer_at < 0:
            raise DamagedPack
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        magic, version, count = FOOTER.unpack_from(content, footer_at)
        records_at = footer_at - count * RECORD.itemsize
        if (magic, version) != (MAGIC, FORMAT_VERSION) or records_at < 0:
            raise DamagedPack
        records = np.frombuffer(content, RECORD, count, records_at)
        self.keys = records["key"]
        self.shapes = np.stack([records["height"], records["width"]], 1)
        self.starts = np.append(0, self.shapes.prod(1).cumsum())
        if 3 * self.starts[-1] != records_at:
            raise DamagedPack
        self.pixels = np.frombuffer(content, np.uint8, records_at).reshape(-1, 3)

    def __getitem__(self, index: int) -> Picture:
        return self.pixels[self.starts[index] : self.starts[index + 1]].reshape(*self.shapes[index], 3)
