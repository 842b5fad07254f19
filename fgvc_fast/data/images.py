"""From samples to batches of model inputs."""

import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from fgvc_fast.config import Augmentation
from fgvc_fast.data.augment import CHANGES, Draws, Numbers
from fgvc_fast.data.cache import resized_pictures
from fgvc_fast.data.cache_folder import CacheFolder, bytes_allowed
from fgvc_fast.data.dataset import Sample
from fgvc_fast.data.pack import Pack
from fgvc_fast.data.read_ahead import read_ahead
from fgvc_fast.data.transfer import Conveyor, upload
from fgvc_fast.data.transforms import Preprocessing
from fgvc_fast.ops import crop_normalize
from fgvc_fast.validation import check_name, check_range

FLIPS: tuple[Augmentation, ...] = ("flip", "vertical_flip")
GPU_SHARE = 1 / 8  # of the free memory. It is small because the model's activations have yet to be allocated.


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


class Crops(NamedTuple):
    """Where a request's crops lie on the device, in the terms of `crop_normalize`."""

    request: Request
    pixels: Tensor
    corners: Numbers
    widths: Numbers


class ImageSet:
    """Samples, served as batches of model inputs.

    Creating it reads every image that is not cached yet, so that bad files are named before training starts.

    Args:
        samples: The images and their labels.
        preprocessing: The model's.
        augment: Random changes. Without any, an image is `preprocessing(picture)`.
        device: Where batches are made and returned.
        dtype: Of the images.
        seed: Of the augmentation.
        workers: Threads that prepare batches ahead while the images are not on the device; at least one does.
        cache: The cache's folder. Without it, FGVC_FAST_CACHE, or else ~/.cache/fgvc_fast/images.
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
        for name in augment:
            check_name("augmentation", name, get_args(Augmentation))
        check_range(preprocessing.image_size, resize_to=preprocessing.resize_to)
        self.samples, self.preprocessing, self.augment = samples, preprocessing, augment
        self.device, self.dtype, self.seed, self.workers = torch.device(device), dtype, seed, max(workers, 1)
        self._labels = np.array([sample.label for sample in samples], np.int64)
        self._pictures = resized_pictures(samples, preprocessing, CacheFolder(cache))

    def __len__(self) -> int:
        return len(self.samples)

    def batches(self, requests: Iterable[Request]) -> Generator[tuple[Tensor, Tensor], None, None]:
        """Normalised channels-last images and their labels, on the device.

        `requests` may be read a few batches ahead. Torch's random state is not used, and nothing waits for the device.
        """
        for crops in self._stage(requests) if self._resident is None else map(self._locate, requests):
            yield self._finish(crops), upload(self._labels.take(crops.request.indices), self.device)

    @cached_property
    def _resident(self) -> Tensor | None:
        """All pixels, if the device can hold them. On the CPU they are the mapped file itself."""
        if not isinstance(self._pictures, Pack) or self._pictures.pixels.nbytes > _capacity(self.device):
            return None
        with warnings.catch_warnings(action="ignore"):  # that the array is read-only
            pixels = torch.from_numpy(self._pictures.pixels)
        return pixels.to(self.device)

    def _draws(self, request: Request) -> Draws:
        return Draws(self.seed, request.first_draw, len(request.indices))

    def _top_left(self, request: Request, shapes: Numbers) -> Numbers:
        """[B, 2]: each crop's first row and column, in pictures of heights and widths `shapes`."""
        spare = shapes - self.preprocessing.image_size
        if "crop" in self.augment:
            return (self._draws(request).uniform("crop", 2).T * (spare + 1)).astype(np.int64)
        return np.round(spare / 2).astype(np.int64)

    def _locate(self, request: Request) -> Crops:
        assert isinstance(self._pictures, Pack)
        assert self._resident is not None
        starts, shapes = self._pictures.starts.take(request.indices), self._pictures.shapes.take(request.indices, 0)
        top, left = self._top_left(request, shapes).T
        return Crops(request, self._resident, starts + top * shapes[:, 1] + left, shapes[:, 1])

    def _stage(self, requests: Iterable[Request]) -> Iterator[Crops]:
        """Cut the crops on the host, ahead of their use. Only this thread calls CUDA, so graph capture is safe."""
        size, conveyor = self.preprocessing.image_size, Conveyor(self.device)

        def fill(job: tuple[Request, Tensor]) -> tuple[Request, Tensor]:
            request, buffer = job
            pictures = [self._pictures[index] for index in request.indices]
            places = self._top_left(request, np.array([picture.shape[:2] for picture in pictures]))
            for crop, picture, (top, left) in zip(buffer.numpy(), pictures, places, strict=True):
                crop[:] = picture[top : top + size, left : left + size]
            return job

        jobs = ((request, conveyor.buffer(len(request.indices), size, size, 3)) for request in requests)
        for request, buffer in read_ahead(fill, jobs, self.workers, self.workers + 1):
            yield _whole(request, conveyor.send(buffer))

    def _finish(self, crops: Crops) -> Tensor:
        request, size = crops.request, self.preprocessing.image_size
        draws, final_size = self._draws(request), request.image_size or size
        flips = np.zeros((2, draws.images), np.int64)
        for axis, flip in enumerate(FLIPS):
            if flip in self.augment:
                flips[axis] = draws.uniform(flip, 1) < 0.5
        changes = [name for name in CHANGES if name in self.augment]
        if changes or final_size != size:
            images = resize(_cut(crops, flips, size, dtype=torch.uint8), [final_size, final_size])
            images = images.contiguous(memory_format=torch.channels_last)
            for name in changes:
                CHANGES[name](images, partial(draws.uniform, name))
            crops, flips = _whole(request, images.movedim(1, 3)), 0 * flips
        mean, std = ([255 * value for value in each] for each in (self.preprocessing.mean, self.preprocessing.std))
        return _cut(crops, flips, final_size, mean=mean, std=std, dtype=self.dtype)


def _capacity(device: torch.device) -> float:
    """The bytes of pictures that may stay on the device."""
    if device.type == "cuda":
        return bytes_allowed("FGVC_FAST_GPU_CACHE_GB", GPU_SHARE * torch.cuda.mem_get_info(device)[0])
    return np.inf if device.type == "cpu" else 0


def _whole(request: Request, squares: Tensor) -> Crops:
    """The crops that are all of uint8 `squares` [B, side, side, 3]."""
    count, side = squares.shape[:2]
    return Crops(request, squares.reshape(-1, 3), np.arange(count) * side**2, np.full(count, side))


def _cut(crops: Crops, flips: Numbers, size: int, **options: Any) -> Tensor:
    windows = upload(np.stack([crops.corners, crops.widths, *flips], 1), crops.pixels.device)
    return crop_normalize(crops.pixels, windows, size, **options)
