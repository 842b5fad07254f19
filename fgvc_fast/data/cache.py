"""Decodes and resizes a list of samples once, for every epoch, rank and later run."""

import hashlib
import logging
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from typing import IO

import numpy as np
import PIL
from tqdm import tqdm

from fgvc_fast import __version__
from fgvc_fast.data.cache_folder import CacheFolder
from fgvc_fast.data.dataset import Sample
from fgvc_fast.data.pack import FORMAT_VERSION, KEY_BYTES, DamagedPack, Pack, Picture, write_pack
from fgvc_fast.data.read_ahead import read_ahead
from fgvc_fast.data.transforms import Preprocessing
from fgvc_fast.devices import usable_cores
from fgvc_fast.files import atomic_write
from fgvc_fast.validation import InputError

MAX_DECODERS = 16  # each holds a whole photograph, and more would only wait for the interpreter's lock
MAX_NAMED = 20  # unreadable images in one message
NO_KEY = bytes(KEY_BYTES)

logger = logging.getLogger(__name__)


class Decoder:
    """The samples' resized pictures, read from their sources at each request."""

    def __init__(self, samples: Sequence[Sample], preprocessing: Preprocessing) -> None:
        self.samples = samples
        self.preprocessing = preprocessing

    def __getitem__(self, index: int) -> Picture:
        return np.asarray(self.preprocessing.resize(self.samples[index].picture()))

    def key(self, index: int) -> bytes:
        """A digest of everything that the picture depends on, or `NO_KEY` if that is not known."""
        try:
            fingerprint = self.samples[index].fingerprint()
        except OSError:
            return NO_KEY  # reading it will name the fault
        resize = self.preprocessing.resize_to, self.preprocessing.keep_aspect
        origin = ascii((fingerprint, resize, FORMAT_VERSION, __version__, PIL.__version__))
        return NO_KEY if fingerprint is None else hashlib.blake2b(origin.encode(), digest_size=KEY_BYTES).digest()


def resized_pictures(samples: Sequence[Sample], preprocessing: Preprocessing, folder: CacheFolder) -> Pack | Decoder:
    """The samples' pack, built if need be, or their decoder if the folder cannot hold one.

    Either way every picture has been read, and an `InputError` names those that cannot be.
    """
    decoder = Decoder(samples, preprocessing)
    try:
        return _find_or_build(decoder, folder)
    except OSError as error:
        logger.warning(
            f"cannot cache images in {folder.path} ({error.strerror or error}), so each epoch decodes them again; "
            "FGVC_FAST_CACHE names another folder and FGVC_FAST_CACHE_GB another limit"
        )
    deque(_read_all(decoder.__getitem__, len(samples)), maxlen=0)
    return decoder


def _find_or_build(decoder: Decoder, folder: CacheFolder) -> Pack:
    keys = [decoder.key(index) for index in range(len(decoder.samples))]
    folder.create()
    if NO_KEY in keys:
        with tempfile.TemporaryFile(dir=folder.path) as nameless:
            _build(nameless, keys, decoder, folder)
            return Pack(nameless)
    path = folder.pack_path(keys)
    with suppress(FileNotFoundError, DamagedPack):
        return folder.use(path)
    with folder.sole_writer():
        with suppress(FileNotFoundError, DamagedPack):  # the previous writer may have built it
            return folder.use(path)
        with atomic_write(path) as partial, partial.open("wb") as file:
            _build(file, keys, decoder, folder)
        logger.info(f"cached {len(keys)} images, {tqdm.format_sizeof(path.stat().st_size, 'B')}, in {folder.path}")
        return folder.use(path)


def _build(file: IO[bytes], keys: Sequence[bytes], decoder: Decoder, folder: CacheFolder) -> None:
    """Write the pack, copying the pictures that other packs hold and decoding the rest."""
    smallest = 3 * decoder.preprocessing.resize_to**2  # with `keep_aspect`, the sizes are known only once decoded
    first_room = folder.make_room(len(keys) * smallest)
    wanted = set(keys) - {NO_KEY}
    held = {key: (pack, at) for pack in folder.packs() for at, key in enumerate(pack.keys.tolist()) if key in wanted}

    def read(index: int) -> Picture:
        pack, at = held.get(keys[index], (decoder, index))
        return pack[at]

    def within_room(pictures: Iterator[Picture], room: float) -> Iterator[Picture]:
        size = len(keys) * smallest
        for picture in pictures:
            size += picture.nbytes - smallest
            if size > room:
                room = folder.make_room(size, file.tell())
            yield picture

    with closing(_read_all(read, len(keys))) as pictures:
        write_pack(file, keys, within_room(pictures, first_room))


def _read_all(read: Callable[[int], Picture], count: int) -> Generator[Picture, None, None]:
    """The pictures in order. After one that cannot be read, the rest are only checked, so that all are named."""

    def attempt(index: int) -> Picture | str:
        try:
            return read(index)
        except InputError as error:
            return str(error)  # the error's traceback would keep the half-decoded picture alive

    faults = []
    threads = min(usable_cores(), MAX_DECODERS)
    outcomes = read_ahead(attempt, range(count), threads, 4 * threads)
    for outcome in tqdm(outcomes, "reading images", count, leave=False, disable=None):
        if isinstance(outcome, str):
            faults.append(outcome)
        elif not faults:
            yield outcome
    if faults:
        others = [f"and {len(faults) - MAX_NAMED} more"] if len(faults) > MAX_NAMED else []
        raise InputError("; ".join(faults[:MAX_NAMED] + others))
