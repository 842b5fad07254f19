"""From samples to batches of model inputs."""

from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from tqdm import tqdm

from fgvc_fast.config import Augmentation
from fgvc_fast.data.dataset import Sample
from fgvc_fast.data.transforms import Preprocessing
from fgvc_fast.validation import InputError

MEMORY_BUDGET = 2**30  # bytes of resized images that one split may keep


class Request(NamedTuple):
    """One batch to load.

    Attributes:
        indices: The samples.
        first_draw: Numbers the batch's images within the run. An image's augmentation depends only on the seed and
            its number, so a run can resume, or divide its batches among any number of ranks.
        image_size: Side of the images, if not the model's. They show the same crop at another resolution.
    """

    indices: Sequence[int]
    first_draw: int = 0
    image_size: int | None = None


class ImageSet(Dataset[tuple[Tensor, int]]):
    """Samples as uint8 [3, size, size] crops with their labels.

    Creating it decodes every image once, so that a bad file is named before training starts. The resized images
    stay in memory as far as `MEMORY_BUDGET` allows.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        preprocessing: Preprocessing,
        augment: Sequence[Augmentation] = (),
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        seed: int = 0,
        workers: int = 0,
        cache: Path | None = None,
    ) -> None:
        self.device, self.dtype, self.seed = device, dtype, seed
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

    def batches(self, requests: Iterable[Request]) -> Generator[tuple[Tensor, Tensor], None, None]:
        """Normalised channels-last images and their labels, on the device. Torch's random state is not used."""
        normalize = self.preprocessing.normalizer().to(self.device)
        for indices, first_draw, size in requests:
            crops = []
            for draw, index in enumerate(indices, first_draw):
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(hash((self.seed, draw)) % 2**32)
                    crops.append(self[index][0])
            images = normalize(torch.stack(crops).to(self.device))
            if size:
                images = F.interpolate(images, size, mode="bilinear", antialias=True)
            yield images.to(self.dtype), torch.tensor([self.samples[i].label for i in indices], device=self.device)

    def _decode(self, index: int) -> Image.Image:
        return self.preprocessing.resize(self.samples[index].picture())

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
