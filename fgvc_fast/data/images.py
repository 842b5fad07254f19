"""Decoding: from samples to the pictures that they show."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset
from tqdm import tqdm

from fgvc_fast.config import Augmentation
from fgvc_fast.data.dataset import Sample
from fgvc_fast.data.transforms import Preprocessing
from fgvc_fast.validation import InputError

MEMORY_BUDGET = 2**30  # bytes of resized images that one split may keep


def read_image(path: str | Path) -> Image.Image:
    """The upright 8-bit RGB picture that a viewer shows, with white behind any transparency."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read image {path}: {getattr(error, 'strerror', None) or error}") from None
    if image.mode == "F":
        raise InputError(f"cannot read image {path}: floating-point pixels have no defined white")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


class ImageSet(Dataset[tuple[Tensor, int]]):
    """Samples as uint8 [3, size, size] crops with their labels.

    Creating it decodes every image once, so that a bad file is named before training starts. The resized images
    stay in memory as far as `MEMORY_BUDGET` allows.
    """

    def __init__(
        self, samples: Sequence[Sample], preprocessing: Preprocessing, augment: Sequence[Augmentation] = ()
    ) -> None:
        self.samples = samples
        self.preprocessing = preprocessing
        self.transform = preprocessing.transform(augment)
        self.kept: dict[int, Image.Image] = {}
        self._decode_all()

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.kept[index] if index in self.kept else self._decode(index)
        return self.transform(image), self.samples[index].label

    def __getstate__(self) -> dict[str, object]:
        # Forked workers share the kept images. Spawned ones would each get a copy, so they read the files instead.
        return self.__dict__ | {"kept": {}}

    def _decode(self, index: int) -> Image.Image:
        source = self.samples[index].source
        return self.preprocessing.resize(read_image(source) if isinstance(source, Path) else source())

    def _decode_all(self) -> None:
        capacity = MEMORY_BUDGET // (4 * self.preprocessing.resize_to**2)  # Pillow stores 4 bytes a pixel

        def attempt(index: int) -> InputError | None:
            try:
                image = self._decode(index)
            except InputError as error:
                return error
            if index < capacity:
                self.kept[index] = image
            return None

        with ThreadPoolExecutor() as pool:
            attempts = pool.map(attempt, range(len(self)))
            errors = [e for e in tqdm(attempts, "reading images", len(self), leave=False, disable=None) if e]
        if errors:
            others = f"; and {len(errors) - 3} more" if len(errors) > 3 else ""
            raise InputError("; ".join(map(str, errors[:3])) + others)
