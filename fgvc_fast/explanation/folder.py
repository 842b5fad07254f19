"""A folder of explanations, whose files have safe and distinct names."""

import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from PIL import Image

from fgvc_fast.validation import InputError

NAME_BYTES = 100  # two of these, a number and a suffix fit any file system's 255


def _safe(name: str) -> str:
    """The words of `name`, in any script, with nothing that a shell or a file system would read otherwise."""
    kept = "".join(c if unicodedata.category(c)[0] in "LMN" or c == "-" else "_" for c in name)
    return re.sub("_+", "_", kept).strip("-_").encode()[:NAME_BYTES].decode(errors="ignore") or "image"


class PictureFolder:
    """Writes pictures as `STEM-NAME.suffix`, or with `STEM-2` and so on where that would replace any file."""

    def __init__(self, path: Path, suffix: str) -> None:
        self.path, self.suffix = path, suffix
        self._numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write to the folder {path}: {error.strerror}") from None

    def write(self, stem: str, pictures: Mapping[str, Image.Image]) -> list[Path]:
        """Save one image's pictures, and return their files."""
        stem = _safe(stem)
        for number in self._numbers[stem.casefold()]:
            start = stem if number == 1 else f"{stem}-{number}"
            paths = [self.path / f"{start}-{_safe(name)}.{self.suffix}" for name in pictures]
            if not any(map(os.path.lexists, paths)):
                break
        for path, picture in zip(paths, pictures.values(), strict=True):
            with path.open("xb") as file:
                picture.save(file, quality=92, subsampling=0)  # PNG ignores both
        return paths
