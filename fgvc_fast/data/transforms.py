"""Resizing, cropping, augmentation and normalisation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import v2

from fgvc_fast.config import Augmentation

# Applied in this order, to the uint8 crop.
AUGMENTATIONS: dict[Augmentation, nn.Module] = {
    "flip": v2.RandomHorizontalFlip(),
    "vertical_flip": v2.RandomVerticalFlip(),
    "affine": v2.RandomApply([v2.RandomAffine(15, (0.1, 0.1), (0.9, 1.1), None, v2.InterpolationMode.BILINEAR)]),
    "auto_augment": v2.AutoAugment(),
    "colour": v2.ColorJitter(brightness=0.126, saturation=0.5),
    "sharpness": v2.RandomAdjustSharpness(2),
    "blur": v2.RandomApply([v2.GaussianBlur(5)], p=0.2),
    "noise": v2.RandomApply([v2.GaussianNoise(sigma=0.03)], p=0.2),
}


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
        """Resize bilinearly, with antialiasing."""
        return v2.functional.resize(image, [self.resize_to] * (1 if self.keep_aspect else 2))

    def transform(self, augment: Sequence[Augmentation] = ()) -> Callable[[Image.Image], Tensor]:
        """The step from a resized picture to a uint8 [3, size, size] crop."""
        crop = v2.RandomCrop if "crop" in augment else v2.CenterCrop
        changes = [change for name, change in AUGMENTATIONS.items() if name in augment]
        return v2.Compose([crop(self.image_size), v2.PILToTensor(), *changes])

    def normalizer(self) -> "Normalize":
        """The last step, which runs on batches on the model's device."""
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
