"""A whole run: from settings to a saved model and its scores."""

import logging
import platform
import time
from dataclasses import replace
from functools import partial
from typing import Any

import timm
import torch

from fgvc_fast import __version__, ops, recipes
from fgvc_fast.config import TrainConfig
from fgvc_fast.data import DataSet, EpochSampler, ImageSet, read_dataset
from fgvc_fast.engine.loop import fit
from fgvc_fast.engine.result import MODEL_FILE, Result, run_folder, write_config
from fgvc_fast.engine.runtime import Runtime
from fgvc_fast.engine.scoring import judge, procedures_of
from fgvc_fast.models import Model, create_model, save
from fgvc_fast.validation import build_settings

logger = logging.getLogger("fgvc_fast")


def versions() -> dict[str, str]:
    """The versions that results depend on."""
    libraries = {"fgvc_fast": __version__, "torch": str(torch.__version__), "timm": timm.__version__}
    return libraries | {"python": platform.python_version()}


def _create_model(config: TrainConfig, dataset: DataSet) -> Model[Any]:
    model = create_model(
        config.model,
        len(dataset.classes),
        backbone=config.backbone,
        pretrained=config.pretrained,
        image_size=config.image_size,
        **config.options,
    )
    for size in set(config.training_sizes) - {config.image_size}:
        model.spec.backbone.probe(model, size)
    model.classes = dataset.classes
    resize_to = round(config.image_size * config.resize_ratio)
    model.preprocessing = replace(model.preprocessing, resize_to=resize_to, keep_aspect=config.keep_aspect)
    return model


def _data_notes(config: TrainConfig, dataset: DataSet) -> list[str]:
    notes = []
    if "test" not in dataset.held_out:
        notes.append("the score is on a validation split, not a test split")
    if config.pretrained and config.dataset in ("cub", "dogs"):
        notes.append("this data set overlaps ImageNet, so pretrained weights may have seen the scored images")
    return notes


def train(**settings: Any) -> Result:
    """Train a model, save it, and score it on the held-out images, which choose nothing.

    The keyword arguments are the fields of `fgvc_fast.config.TrainConfig`; the recipe completes them.

    Raises:
        InputError: A setting, the data or the output folder cannot be used. This comes before the first step.
        FloatingPointError: A loss stopped being finite.
    """
    start = time.perf_counter()
    asked = build_settings(TrainConfig, settings, "setting")
    dataset = read_dataset(asked.data, asked.holdout)
    config = recipes.resolve(settings, dataset.name)
    runtime = Runtime.choose(config)

    with run_folder(config) as folder, runtime.activate():
        torch.manual_seed(config.seed)
        model = _create_model(config, dataset)
        objective = model.objective().to(runtime.device).to(memory_format=torch.channels_last)
        sampler = EpochSampler(
            [sample.label for sample in dataset.train],
            config.batch_size,
            images_per_class=objective.images_per_class,
            epochs=config.epochs,
            seed=config.seed,
        )
        load = partial(ImageSet, device=runtime.device, workers=runtime.workers, cache=config.cache)
        images = load(dataset.train, model.preprocessing, config.augment, dtype=runtime.dtype, seed=config.seed)
        held_out = {split: load(samples, model.preprocessing) for split, samples in dataset.held_out.items()}

        weights = "pretrained" if config.pretrained else "from scratch"
        logger.info(
            f"training {config.model} on {config.backbone} ({weights}) at {config.image_size} pixels: "
            f"{len(images)} images of {len(model.classes)} classes, {model.classes[0]!r} to {model.classes[-1]!r}, "
            f"on {runtime.device}"
        )
        notes = objective.notes + _data_notes(config, dataset)
        for note in notes:
            logger.warning(f"note: {note}")
        history = fit(objective, images, sampler, config, runtime)
        save(model, folder / MODEL_FILE)
        write_config(config, folder)
        scores = {}
        for split, images in held_out.items():
            verdicts = judge(procedures_of(model.eval()), images, config.batch_size, runtime)
            scores[split] = {name: found.score() for name, found in verdicts.items()}

    backends = {op: by_device.get(runtime.device.type) for op, by_device in ops.describe_backends().items()}
    result = Result(
        checkpoint=folder / MODEL_FILE,
        split="test" if "test" in scores else "validation",
        scores=scores,
        history=history,
        config=config,
        environment=runtime.describe() | {"versions": versions(), "backends": backends},
        notes=notes,
        seconds=time.perf_counter() - start,
    )
    result.write()
    return result
