"""Generated birds whose species differ only in the colours of three small parts."""

import itertools
import math
import random
from functools import partial

from PIL import Image, ImageDraw

from fgvc_fast.data.dataset import DataSet, Sample

SIDE = 128
TRAIN_PER_CLASS, TEST_PER_CLASS = 100, 40
PARTS = {"crest": ("red", "yellow"), "wing": ("blue", "white"), "tail": ("lime", "black")}
SPECIES = list(itertools.product(*PARTS.values()))

# Discs (x, y, radius) in units of the image's side, around the bird's centre.
BODY = ((0.0, 0.0, 0.17), (-0.12, 0.03, 0.11), (0.17, -0.12, 0.09))
PART_DISCS = ((0.19, -0.21, 0.045), (-0.01, 0.01, 0.045), (-0.25, 0.05, 0.045))

Disc = tuple[float, float, float]


def _place(discs: tuple[Disc, ...], seed: int) -> list[Disc]:
    """Move discs from the bird's frame to image pixels, in the pose that `seed` gives."""
    pose = random.Random(f"pose {seed}")
    centre_x, centre_y = (pose.uniform(0.42, 0.58) * SIDE for _ in range(2))
    angle, scale, facing = pose.uniform(-0.5, 0.5), pose.uniform(0.85, 1.1) * SIDE, pose.choice((-1, 1))
    cos, sin = scale * math.cos(angle), scale * math.sin(angle)
    return [(centre_x + facing * (x * cos - y * sin), centre_y + x * sin + y * cos, r * scale) for x, y, r in discs]


def part_places(seed: int) -> dict[str, Disc]:
    """Where each part of the bird `seed` is drawn, in pixels."""
    return dict(zip(PARTS, _place(PART_DISCS, seed), strict=True))


def draw_bird(label: int, seed: int) -> Image.Image:
    """Draw one bird. Everything but the colours of its parts depends on `seed` alone."""
    chance = random.Random(seed)

    def dull_colour() -> tuple[int, ...]:
        return tuple(chance.randint(80, 170) for _ in range(3))

    image = Image.new("RGB", (SIDE, SIDE), dull_colour())
    canvas = ImageDraw.Draw(image)
    clutter = [(chance.uniform(0, SIDE), chance.uniform(0, SIDE), chance.uniform(4, 16)) for _ in range(12)]
    plumage = dull_colour()
    for x, y, radius in clutter:
        canvas.circle((x, y), radius, dull_colour())
    for x, y, radius in _place(BODY, seed):
        canvas.circle((x, y), radius, plumage)
    for (x, y, radius), colour in zip(part_places(seed).values(), SPECIES[label], strict=True):
        canvas.circle((x, y), radius, colour)
    return image


def builtin_dataset() -> DataSet:
    """Eight species, the same on every machine and with nothing to download."""
    count = len(SPECIES)
    seeds = range(count * (TRAIN_PER_CLASS + TEST_PER_CLASS))
    samples = [Sample(partial(draw_bird, seed % count, seed), seed % count) for seed in seeds]
    names = [", ".join(f"{colour} {part}" for colour, part in zip(look, PARTS, strict=True)) for look in SPECIES]
    return DataSet("builtin", names, samples[: count * TRAIN_PER_CLASS], {"test": samples[count * TRAIN_PER_CLASS :]})
