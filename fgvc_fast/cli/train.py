"""Train a model, save it and score it."""

from typing import Any

import jsonargparse

from fgvc_fast.config import TrainConfig


def add_arguments(parser: jsonargparse.ArgumentParser) -> None:
    parser.add_argument("--config", action="config", help="A YAML file of settings. Later arguments override it.")
    parser.add_class_arguments(TrainConfig)


def run(config: object = None, **settings: Any) -> None:
    from torch import OutOfMemoryError

    from fgvc_fast.engine import train

    try:
        result = train(**settings)
    except OutOfMemoryError:
        raise MemoryError("the device is out of memory; lower batch_size or image_size") from None
    for split, scores in result.scores.items():
        for procedure, score in scores.items():
            name = split if len(scores) == 1 else f"{split}, {procedure}"
            print(f"{name}: top-1 {score.top1:.1f}%, top-5 {score.top5:.1f}% of {score.images} images")
    print(f"saved {result.checkpoint} after {result.seconds:.0f} s")
