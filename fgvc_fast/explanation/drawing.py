"""Heat maps and boxes, drawn on a photograph."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

Box = tuple[float, float, float, float]  # x0 y0 x1 y1; pixel (i, j) covers [i, i + 1) x [j, j + 1)

BOXES = "boxes"  # the name of the picture that shows them all
BOX_COLOURS = ("#ffd600", "#00e5ff", "#ff80ab", "#76ff03", "#ff9100", "#ffffff")
OPACITY = (0.25, 0.6)  # of the coldest and the hottest colour


def _whole_pixels(box: Box) -> tuple[int, int, int, int]:
    """The pixels whose centres lie in the box, and at least one."""
    x0, y0, x1, y1 = (math.ceil(edge - 0.5) for edge in box)
    return x0, y0, max(x1, x0 + 1), max(y1, y0 + 1)


def _stroke(picture: Image.Image) -> int:
    return math.ceil(math.sqrt(picture.width * picture.height) / 200)


def _shade_unseen(photograph: Image.Image, seen: Box) -> Image.Image:
    """Dark, grey and hatched outside `seen`."""
    shaded = photograph.convert("L").point(lambda level: 20 + level * 0.4).convert("RGB")
    canvas, stroke = ImageDraw.Draw(shaded), _stroke(photograph)
    for x in range(0, shaded.width + shaded.height, 8 * stroke):
        canvas.line((x, 0, x - shaded.height, shaded.height), "#666666", max(stroke // 2, 1))
    window = _whole_pixels(seen)
    shaded.paste(photograph.crop(window), window)
    shaded.info.clear()  # the photograph's comments and profile would be saved with the drawing
    return shaded


def _draw_heat(backdrop: Image.Image, seen: Box, heat: Tensor) -> Image.Image:
    window = x0, y0, x1, y1 = _whole_pixels(seen)
    # The window's edges lie up to half a pixel from those of `seen`, so the map gets a margin to sample from.
    scale = np.tile(np.array(heat.shape[::-1]) / np.subtract(seen[2:], seen[:2]), 2)
    extent = (np.array(window) - np.tile(seen[:2], 2)) * scale
    margin = math.ceil(scale.max())
    levels = Image.fromarray(np.pad((255 * heat.numpy()).round().astype(np.uint8), margin, "edge"))
    levels = levels.transform(
        (x1 - x0, y1 - y0), Image.Transform.EXTENT, (extent + margin).tolist(), Image.Resampling.BILINEAR
    )
    palette = colormaps["turbo"](np.arange(256), alpha=np.linspace(*OPACITY, 256), bytes=True)
    levels.putpalette(palette.tobytes(), "RGBA")
    picture, colours = backdrop.copy(), levels.convert("RGBA")
    picture.paste(colours, window, colours)
    return picture


def _draw_boxes(backdrop: Image.Image, boxes: Mapping[str, Sequence[Box]]) -> Image.Image:
    picture, stroke = backdrop.copy(), _stroke(backdrop)
    canvas, font = ImageDraw.Draw(picture), ImageFont.load_default(max(6 * stroke, 10))
    groups = list(zip(boxes.items(), cycle(BOX_COLOURS)))
    for (_, group), colour in reversed(groups):  # the first lies on top
        for x0, y0, x1, y1 in map(_whole_pixels, group):
            canvas.rectangle((x0 - 1, y0 - 1, x1, y1), outline="black", width=stroke + 2)
            canvas.rectangle((x0, y0, x1 - 1, y1 - 1), outline=colour, width=stroke)
    x, height = 0.0, font.getbbox("Ay")[3] + stroke  # the key runs along the top edge, which the model seldom sees
    for (name, group), colour in groups:
        if group:
            width = font.getlength(name) + 2 * stroke
            canvas.rectangle((x, 0, x + width, height), colour)
            canvas.text((x + stroke, 0), name, "black", font)
            x += width + stroke
    return picture


def draw(
    photograph: Image.Image, seen: Box, maps: Mapping[str, Tensor], boxes: Mapping[str, Sequence[Box]]
) -> Iterator[tuple[str, Image.Image]]:
    """A named picture for each map, which covers `seen` and runs from 0 to 1, and one for all the boxes."""
    backdrop = _shade_unseen(photograph, seen)
    for name, heat in maps.items():
        yield name, _draw_heat(backdrop, seen, heat)
    if boxes:
        yield BOXES, _draw_boxes(backdrop, boxes)
