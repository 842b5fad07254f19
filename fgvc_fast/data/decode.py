"""From an image file to the picture that it shows."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fgvc_fast.validation import InputError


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
