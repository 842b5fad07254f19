"""Resizing, cropping and normalisation of one picture, as a saved model records them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import v2

MAX_ASPECT = 16  # a 1×5,000 strip would otherwise grow to gigabytes


@dataclass(frozen=True)
class Preprocessing:
    """How a picture becomes a model's input: resize, crop the centre, normalise.

    Args:
        image_size: Side of the crop.
        resize_to: Both sides before cropping, or the short one with `keep_aspect`.
        keep_aspect: See `resize_to`.
        mean: Per channel, of pixels scaled to [0, 1].
        std: Likewise.
    """

    image_size: int
    resize_to: int
    keep_aspect: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def resize(self, image: Image.Image) -> Image.Image:
        """Resize bilinearly, with antialiasing. With `keep_aspect`, only the middle `MAX_ASPECT`:1 of a strip stays."""
        width, height = self._scaled(image.size)
        # Even, so that the central crop rounds the same way.
        left, top = (max(side - MAX_ASPECT * self.resize_to, 0) // 4 * 2 for side in (width, height))
        x, y = left * image.width / width, top * image.height / height
        kept = (x, y, image.width - x, image.height - y)
        return image.resize((width - 2 * left, height - 2 * top), Image.Resampling.BILINEAR, kept)

    def window(self, size: tuple[int, int]) -> tuple[float, float, float, float]:
        """x₀, y₀, x₁, y₁ of what the model sees of a picture of this width and height, in the picture's pixels."""
        width, height = self._scaled(size)
        left, top = (round((side - self.image_size) / 2) for side in (width, height))
        x, y = size[0] / width, size[1] / height
        return left * x, top * y, (left + self.image_size) * x, (top + self.image_size) * y

    def _scaled(self, size: tuple[int, int]) -> list[int]:
        return [self.resize_to * side // min(size) if self.keep_aspect else self.resize_to for side in size]

    def transform(self) -> v2.Compose:
        """The step from a resized picture to its uint8 [3, size, size] centre."""
        return v2.Compose([v2.CenterCrop(self.image_size), v2.PILToTensor()])

    def normalizer(self) -> "Normalize":
        """The last step, as a module that takes batches."""
        return Normalize(self.mean, self.std)

    def __call__(self, image: Image.Image) -> Tensor:
        """All of it for one RGB picture: float32 [3, size, size]."""
        return self.normalizer()(self.transform()(self.resize(image))[None])[0]


class Normalize(nn.Module):
    """Pixels [B, 3, H, W] in 0..255 to float32 channels-last model inputs, and back."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std).view(3, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels.contiguous(memory_format=torch.channels_last) - self.mean) / self.std

    def undo(self, images: Tensor) -> Tensor:
        """The pixels behind normalised images."""
        return images * self.std + self.mean
