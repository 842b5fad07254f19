"""Where packs live, who may write one, and which make way for it."""

import errno
import fcntl
import hashlib
import logging
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from fgvc_fast.data.pack import DamagedPack, Pack
from fgvc_fast.files import PARTIAL_PREFIX, user_cache
from fgvc_fast.validation import InputError

SUFFIX = ".fgvcpack"
DISK_SHARE = 0.5  # of the space that would be free without the cache
KEEP_UNUSED_SECONDS = 14 * 24 * 3600

logger = logging.getLogger(__name__)


def bytes_allowed(variable: str, default: float) -> float:
    """The gigabytes that an environment variable gives, in bytes."""
    text = os.environ.get(variable)
    if not text:
        return default
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"{variable} must be a number of gigabytes, got {text!r}")


class CacheFolder:
    """A folder of packs. Nothing else in it is counted or removed.

    A pack never changes once it has its name. Its users hold a shared lock on it, which ends with their process.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = Path(os.path.expanduser(path or os.environ.get("FGVC_FAST_CACHE") or user_cache("images")))

    def create(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)  # the pictures may be private

    def pack_path(self, keys: Sequence[bytes]) -> Path:
        return self.path / (hashlib.blake2b(b"".join(keys), digest_size=16).hexdigest() + SUFFIX)

    def use(self, path: Path) -> Pack:
        """Map a pack, and keep it from removal for as long as it is mapped."""
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            with suppress(OSError):  # a read-only cache still serves
                os.utime(path)
            return Pack(file)

    def packs(self) -> Iterator[Pack]:
        """Every readable pack."""
        for path in self.path.glob(f"*{SUFFIX}"):
            with suppress(OSError, DamagedPack), path.open("rb") as file:
                yield Pack(file)

    @contextmanager
    def sole_writer(self) -> Iterator[None]:
        """Wait until no other process is writing a pack here, and clear away what a killed one left."""
        with (self.path / f"{SUFFIX}-lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                logger.info(f"waiting for another process that is caching images in {self.path}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            for partial in self.path.glob(f"{PARTIAL_PREFIX}*{SUFFIX}"):
                partial.unlink()
            yield

    def make_room(self, size: int, written: int = 0) -> float:
        """Remove expired packs, then the least recently used until a new one of `size` bytes fits, or raise OSError.

        Returns how large the new pack may grow. `written` is how much of it is on the disk already.
        """
        packs = {}
        for path in self.path.glob(f"[!.]*{SUFFIX}"):
            with suppress(FileNotFoundError):
                packs[path] = path.stat()
        held = sum(status.st_size for status in packs.values())
        space = shutil.disk_usage(self.path).free + held + written
        limit = min(bytes_allowed("FGVC_FAST_CACHE_GB", DISK_SHARE * space), space)
        for path in sorted(packs, key=lambda path: packs[path].st_mtime_ns):
            expired = time.time() - packs[path].st_mtime > KEEP_UNUSED_SECONDS
            if (expired or limit - held < size <= limit) and _remove_unless_used(path):
                held -= packs[path].st_size
        if size > limit - held:
            room = f"{size / 1e9:.3g} GB are needed, and the cache may take {limit / 1e9:.3g} GB in all"
            raise OSError(errno.ENOSPC, room)
        return limit - held


def _remove_unless_used(path: Path) -> bool:
    with suppress(OSError), path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()
    return not path.exists()
