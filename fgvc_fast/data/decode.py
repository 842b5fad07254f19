"""From an image file to the picture that it shows."""

import struct
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fgvc_fast.validation import InputError

MAX_PIXELS = 178_956_970  # Pillow's own limit, held here too because other libraries switch theirs off

_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error, Image.DecompressionBombError)


def _unreadable(name: object, error: Exception) -> InputError:
    reason = getattr(error, "strerror", None) or error
    if isinstance(error, Image.DecompressionBombError):
        reason = f"it has more than {MAX_PIXELS:,} pixels; scale it down"
    elif isinstance(error, UnidentifiedImageError):
        reason = "it is in no format that Pillow reads"
    return InputError(f"cannot read image {name}: {reason}")


def _convert(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if image.format == "EPS":  # Pillow would hand it to Ghostscript
        raise ValueError("PostScript is a program, not a picture")
    if image.mode == "F":
        raise ValueError("floating-point pixels have no defined white")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        grey = np.asarray(image).clip(0, 65535)
        grey = np.where(grey == image.info["transparency"], 65535, grey) if "transparency" in image.info else grey
        image = Image.fromarray((grey >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def upright_rgb(image: Image.Image, name: str = "in memory") -> Image.Image:
    """A copy of `image` as a viewer shows it: upright, 8-bit RGB, with white behind any transparency."""
    try:
        return _convert(image)
    except _DECODING_ERRORS as error:
        raise _unreadable(getattr(image, "filename", None) or name, error) from None


def read_image(path: str | Path) -> Image.Image:
    """The picture in a file, as `upright_rgb` gives it. One above `MAX_PIXELS` is refused from its header."""
    try:
        with Image.open(path) as file:
            return _convert(file)
    except _DECODING_ERRORS as error:
        raise _unreadable(path, error) from None
