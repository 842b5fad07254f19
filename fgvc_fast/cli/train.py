"""Train a model, save it and score it."""

import os
from pathlib import Path
from typing import Any

import jsonargparse

from fgvc_fast.config import TrainConfig
from fgvc_fast.text import printable


def add_arguments(parser: jsonargparse.ArgumentParser) -> None:
    parser.add_argument("--config", action="config", help="A YAML file of settings. Later arguments override it.")
    parser.add_argument("--resume", type=Path, help="The folder of an unfinished run, to go on with its own settings.")
    parser.add_class_arguments(TrainConfig)


def run(config: object = None, **settings: Any) -> None:
    from fgvc_fast.engine import train

    result = train(**settings)
    if result.environment["ranks"] > 1 and os.environ.get("RANK") != "0":
        return
    for split, scores in result.scores.items():
        for procedure, score in scores.items():
            print(f"{split if len(scores) == 1 else f'{split}, {procedure}'}: {score}")
    chosen = f" (epoch {result.epoch})" if result.config.select == "best" else ""
    print(f"saved {printable(result.checkpoint)}{chosen} after {result.seconds:.0f} s")
