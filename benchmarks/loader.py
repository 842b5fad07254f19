"""Times the loader against Pillow + torchvision, the building of its cache, and the share of a step that it takes.

python -m benchmarks.loader --data CUB_200_2011 --output benchmarks/results/loader.json
"""

import itertools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jsonargparse
import PIL
import torch
import torchvision
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

import fgvc_fast
from benchmarks.ops.machine import Call, copy_rate, time_interleaved
from fgvc_fast.allocator import keep_freed_memory
from fgvc_fast.config import Augmentation, TrainConfig
from fgvc_fast.data import ImageSet, Preprocessing, Request, Sample, read_dataset
from fgvc_fast.engine.runtime import Runtime

FORMAT_VERSION = 1
BATCH = 16
DTYPE = torch.bfloat16
STEPS_PER_TIMING = 20

Batches = Iterator[tuple[Tensor, Tensor]]
Augment = tuple[Augmentation, ...]

# The lists that the recipes use.
PLAIN: Augment = ("crop", "flip")
AUGMENTS: list[Augment] = [
    PLAIN,
    (*PLAIN, "colour"),
    (*PLAIN, "sharpness"),
    (*PLAIN, "auto_augment"),
    ("flip", "vertical_flip", "affine", "blur", "noise"),
]
TORCHVISION = {
    "flip": v2.RandomHorizontalFlip(),
    "vertical_flip": v2.RandomVerticalFlip(),
    "affine": v2.RandomApply([v2.RandomAffine(15, (0.1, 0.1), (0.9, 1.1), None, v2.InterpolationMode.BILINEAR)]),
    "auto_augment": v2.AutoAugment(),
    "colour": v2.ColorJitter(brightness=0.126, saturation=0.5),
    "sharpness": v2.RandomAdjustSharpness(2),
    "blur": v2.RandomApply([v2.GaussianBlur(5)], p=0.2),
}


def endless_requests(count: int, size: int | None = None) -> Iterator[Request]:
    return (Request(torch.randint(count, (BATCH,)).tolist(), draw, size) for draw in itertools.count(0, BATCH))


def torchvision_batches(
    resized: Callable[[int], Image.Image], count: int, preprocessing: Preprocessing, augment: Augment, size: int | None
) -> Iterator[Tensor]:
    """What a DataLoader's worker does with the usual transforms, without the cost of passing the batch on."""
    steps = [(v2.RandomCrop if "crop" in augment else v2.CenterCrop)(preprocessing.image_size)]
    steps += [v2.Resize(size)] if size else []
    steps += [change for name, change in TORCHVISION.items() if name in augment]
    steps += [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]
    steps += [v2.RandomApply([v2.GaussianNoise(sigma=0.03)], p=0.2)] if "noise" in augment else []
    transform = v2.Compose([*steps, v2.Normalize(preprocessing.mean, preprocessing.std, inplace=True)])
    for request in endless_requests(count):
        yield torch.stack([transform(resized(index)) for index in request.indices])


def rates(
    samples: Sequence[Sample], preprocessing: Preprocessing, cache: Path, seconds: float
) -> Iterator[dict[str, Any]]:
    """Quartiles of the images per second on one core, for each list of augmentations and for half the size."""

    def from_file(index: int) -> Image.Image:
        return preprocessing.resize(samples[index].picture())

    decoded = [from_file(index) for index in range(len(samples))]
    plain = next(ImageSet(samples, preprocessing, cache=cache).batches([Request([0])]))[0]
    torch.testing.assert_close(plain[0], next(torchvision_batches(from_file, 1, preprocessing, (), None))[0])

    for augment, size in [*((each, None) for each in AUGMENTS), (PLAIN, preprocessing.image_size // 2)]:
        ours = ImageSet(samples, preprocessing, augment, dtype=DTYPE, cache=cache)
        for _ in ours.batches(Request([index]) for index in range(len(samples))):
            pass  # as after the first epoch, the pack's pages are mapped
        sides: dict[str, Iterator[Any]] = {
            "ours": ours.batches(endless_requests(len(samples), size)),
            "pillow": torchvision_batches(from_file, len(samples), preprocessing, augment, size),
            "pillow_decoded": torchvision_batches(decoded.__getitem__, len(samples), preprocessing, augment, size),
        }
        times = time_interleaved({name: partial(next, side) for name, side in sides.items()}, "cpu", seconds)
        speeds = {name: [round(BATCH / each) for each in reversed(quartiles)] for name, quartiles in times.items()}
        yield {"augment": augment, "size": size or preprocessing.image_size, **speeds}


def cache_times(samples: Sequence[Sample], preprocessing: Preprocessing, cache: Path) -> dict[str, float]:
    """Seconds to build the cache in an empty folder, to open it again, and to follow a list that lost an image."""
    times = {}
    for name, chosen in {"build": samples, "reopen": samples, "rebuild": samples[1:]}.items():
        start = time.perf_counter()
        ImageSet(chosen, preprocessing, cache=cache)
        times[name] = round(time.perf_counter() - start, 3)
    return times


def waiting_shares(
    samples: Sequence[Sample], preprocessing: Preprocessing, cache: Path, device: str, backbone: str
) -> dict[str, float]:
    """The share of a training step that the loader takes: 1 − its time on a ready batch / its time on new ones."""
    classes, size = 1 + max(sample.label for sample in samples), preprocessing.image_size
    model = fgvc_fast.create_model("plain", num_classes=classes, backbone=backbone, pretrained=False, image_size=size)
    objective = model.objective().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    forward = torch.compile(objective, fullgraph=True)
    optimizer = torch.optim.AdamW(objective.parameters(), 1e-4, fused=True)

    def train(batches: Batches) -> None:
        for batch in itertools.islice(batches, STEPS_PER_TIMING):
            with torch.autocast(torch.device(device).type, DTYPE):
                loss = forward(*batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    calls: dict[str, Call] = {}
    for (place, gigabytes), augment in itertools.product({"resident": "inf", "pinned": "0"}.items(), AUGMENTS):
        images = ImageSet(samples, preprocessing, augment, device=device, dtype=DTYPE, workers=4, cache=cache)
        batches = images.batches(endless_requests(len(samples)))
        with mock.patch.dict(os.environ, FGVC_FAST_GPU_CACHE_GB=gigabytes):
            train(batches)  # places the pictures, and compiles
        calls[f"{place}: {', '.join(augment)}"] = partial(train, batches)
    times = time_interleaved({"ready": partial(train, itertools.repeat(next(batches))), **calls}, device)
    return {name: round(1 - times["ready"][1] / times[name][1], 4) for name in calls}


def main(
    data: Path | None = None,
    images: int = 600,
    resize_to: int = 600,
    image_size: int = 448,
    seconds: float = 8,
    backbone: str = "resnet50",
    output: Path | None = None,
) -> None:
    """Time the loader.

    Args:
        data: A data set of photographs. Without it, the built-in images, which are far quicker to read.
        images: How many of its training images to use.
        resize_to: Both sides before cropping.
        image_size: Side of the crop.
        seconds: About the most that one row's timings take.
        backbone: Of the training step, which is timed only on a GPU.
        output: A JSON file for the figures.
    """
    keep_freed_memory()
    samples = read_dataset(data).train[:images]
    preprocessing = Preprocessing(image_size, resize_to, False, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "hardware": Runtime.choose(TrainConfig(device="cpu")).describe()["hardware"],
        "cores": os.cpu_count(),
        "versions": {module.__name__: module.__version__ for module in (fgvc_fast, torch, torchvision, PIL)},
        "settings": {"images": len(samples), "resize_to": resize_to, "batch": BATCH, "dtype": str(DTYPE)},
    }
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(folder)
        results["cache_seconds"] = cache_times(samples, preprocessing, cache)
        if torch.cuda.is_available():
            results["gpu"] = torch.cuda.get_device_name()
            results["waiting_shares"] = waiting_shares(samples, preprocessing, cache, "cuda", backbone)
        torch.set_num_threads(1)
        results["images_per_second"] = list(rates(samples, preprocessing, cache, seconds))
    results["copy_floor_images_per_second"] = round(copy_rate("cpu") / (3 * image_size**2 * (1 + DTYPE.itemsize)))
    text = json.dumps(results, indent=2)
    print(text)
    if output:
        output.write_text(text + "\n")


if __name__ == "__main__":
    jsonargparse.auto_cli(main)
