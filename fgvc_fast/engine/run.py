"""A whole run: from settings to a saved model and its scores."""

import logging
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fgvc_fast import recipes
from fgvc_fast.config import TrainConfig
from fgvc_fast.data import DataSet, EpochSampler, ImageSet, read_dataset
from fgvc_fast.devices import memory_advice
from fgvc_fast.engine.checkpoint import Checkpoint, Identity
from fgvc_fast.engine.compilation import compiler_settings
from fgvc_fast.engine.environment import describe_environment, notes_on_run
from fgvc_fast.engine.folder import CHECKPOINT_FILE, PYTHON_DATA, plain_settings, run_folder, stored_data, write_config
from fgvc_fast.engine.loop import Trainer
from fgvc_fast.engine.metrics import MetricsLog, check_tensorboard
from fgvc_fast.engine.progress import Progress
from fgvc_fast.engine.ranks import Ranks
from fgvc_fast.engine.result import Result
from fgvc_fast.engine.runtime import Runtime
from fgvc_fast.engine.scoring import STANDARD, Score, judge, procedures_of
from fgvc_fast.engine.selection import Selection, best_epoch, data_digest, reported_split, with_watched_split
from fgvc_fast.models import Model, create_model, save
from fgvc_fast.models.modes import evaluating
from fgvc_fast.models.saved import MODEL_FILE, load_distinct_state
from fgvc_fast.validation import InputError

logger = logging.getLogger("fgvc_fast")

MEMORY_ADVICE = "raise accumulate, which keeps the batch, or lower batch_size or image_size"


def _settings_to_resume(folder: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The unfinished run's settings, under those that are given now."""
    if given.get("out") is not None:
        raise InputError("a resumed run stays in its folder; give resume or out, not both")
    checkpoint = Checkpoint.read(folder, tensors=False)
    if checkpoint is None:
        raise InputError(f"{folder} holds no unfinished run: it has no {CHECKPOINT_FILE}")
    return recipes.merge(checkpoint.identity.settings, given) | {"out": folder}


def _read_data(settings: dict[str, Any]) -> tuple[TrainConfig, DataSet]:
    """The data, and the settings as the recipe completes them for these data."""
    source = settings.get("data")
    in_python = not isinstance(source, str | Path | None)
    settings = settings | {"data": PYTHON_DATA} if in_python else settings
    asked = recipes.resolve(settings, "other")  # a mistyped name need not wait for the data
    if asked.tensorboard:
        check_tensorboard()
    dataset = read_dataset(source if in_python else stored_data(asked), asked.holdout)
    return recipes.resolve(settings, dataset.name), dataset


def _create_model(config: TrainConfig, classes: list[str], pretrained: bool) -> Model[Any]:
    model = create_model(
        config.model,
        len(classes),
        backbone=config.backbone,
        pretrained=pretrained,
        image_size=config.image_size,
        **config.options,
    )
    for size in set(config.training_sizes) - {config.image_size}:
        model.spec.backbone.probe(model, size)
    model.classes = classes
    resize_to = round(config.image_size * config.resize_ratio)
    model.preprocessing = replace(model.preprocessing, resize_to=resize_to, keep_aspect=config.keep_aspect)
    return model


def _starting_point(folder: Path, identity: Identity, environment: dict[str, Any]) -> Checkpoint:
    """The folder's checkpoint, if it is this run's, or an empty one if there is none."""
    found = Checkpoint.read(folder)
    if found is None:
        return Checkpoint(identity, environment)
    if difference := found.identity.difference(identity):
        raise InputError(
            f"{folder} holds an unfinished run with {difference}; go on with its settings, choose another out, "
            f"or delete its {CHECKPOINT_FILE}"
        )
    logger.info(f"resuming {folder} after step {found.tally.steps}")
    changed = [f"{name} {value}" for name, value in found.environment.items() if environment.get(name) != value]
    notes = [f"up to step {found.tally.steps} the run had {', '.join(changed)}"] if changed else []
    return replace(found, identity=identity, environment=environment, notes=found.notes + notes)


class Run:
    """One rank's part in a run. Creating it makes every check that can come before the first step."""

    def __init__(self, config: TrainConfig, dataset: DataSet, runtime: Runtime, ranks: Ranks, held: ExitStack) -> None:
        """`held` keeps the folder and the logs until the run is over."""
        dataset, self.watched = with_watched_split(dataset, config)
        self.config, self.dataset, self.runtime, self.ranks, self.held = config, dataset, runtime, ranks, held
        self.pass_size = config.pass_size(ranks.count)

        identity = Identity(plain_settings(config), data_digest(dataset, self.watched))
        for rank, theirs in enumerate(identities := ranks.collect(identity)):
            if difference := theirs.difference(identities[0]):
                raise InputError(f"all ranks must make the same run, but rank {rank} has {difference}")
        self.folder = ranks.on_leader(lambda: held.enter_context(run_folder(config)))
        environment = describe_environment(config, runtime, ranks)
        self.start = ranks.on_leader(lambda: _starting_point(self.folder, identity, environment))

        torch.manual_seed(config.seed)
        self.model = _create_model(config, dataset.classes, config.pretrained and not self.start.tally.steps)
        self.objective = self.model.objective().to(runtime.device).to(memory_format=torch.channels_last)
        self.sampler = EpochSampler(
            [sample.label for sample in dataset.train],
            config.batch_size,
            images_per_class=self.objective.images_per_class,
            epochs=config.epochs,
            seed=config.seed,
            rank=ranks.index,
            ranks=ranks.count,
            accumulate=config.accumulate,
        )
        load = partial(
            ImageSet,
            preprocessing=self.model.preprocessing,
            device=runtime.device,
            workers=runtime.workers,
            cache=config.cache,
        )
        self.images = load(dataset.train, augment=config.augment, dtype=runtime.dtype, seed=config.seed)
        self.held_out = {split: load(samples) for split, samples in dataset.held_out.items()}
        self.notes = notes_on_run(config, dataset, self.objective, self.pass_size) + self.start.notes

    def complete(self, began: float) -> Result:
        """Train, save and score. `began` is this process's start, by `time.perf_counter`."""
        config, start, ranks = self.config, self.start, self.ranks
        began -= start.seconds
        log = None
        if ranks.leads:
            self._announce()
            log = MetricsLog(self.folder, config.tensorboard, start.tally.steps, start.metrics_size)
            self.held.callback(log.close)

        selection = Selection(self.model, config, self.watched, lambda split: self._score(split, False)[STANDARD])
        progress = Progress(start.tally, self.sampler.steps_per_epoch, config, self.runtime, ranks, log)
        with closing(progress), compiler_settings(config):
            Trainer(
                self.objective,
                self.sampler,
                config,
                self.runtime,
                ranks,
                progress,
                selection,
                start,
                self.folder,
                began,
            ).fit(self.images)
        history, epoch = progress.tally.history, config.epochs
        if config.select == "best":
            epoch = best_epoch(history)
            load_distinct_state(self.model, selection.best_weights)

        scores = {split: self._score(split) for split in self.held_out}
        result = Result(
            checkpoint=self.folder / MODEL_FILE,
            epoch=epoch,
            split=reported_split(self.dataset),
            scores=scores,
            history=history,
            config=config,
            data_digest=start.identity.data,
            environment=start.environment,
            notes=self.notes,
            seconds=time.perf_counter() - began,
        )
        ranks.on_leader(lambda: self._write(result, log))
        return result

    def _announce(self) -> None:
        config, classes = self.config, self.model.classes
        weights = "pretrained" if config.pretrained else "from scratch"
        place = self.runtime.device if self.ranks.count == 1 else f"{self.ranks.count} ranks"
        logger.info(
            f"training {config.model} on {config.backbone} ({weights}) at {config.image_size} pixels: "
            f"{len(self.images)} images of {len(classes)} classes, {classes[0]!r} to {classes[-1]!r}, "
            f"on {place}, into {self.folder}"
        )
        for note in self.notes:
            logger.warning(f"note: {note}")

    def _score(self, split: str, every_procedure: bool = True) -> dict[str, Score]:
        self.ranks.share_buffers(self.objective)
        procedures = procedures_of(self.model) if every_procedure else {STANDARD: self.model}
        with evaluating(self.objective):
            verdicts = judge(procedures, self.held_out[split], self.pass_size, self.runtime, self.ranks)
        return {name: found.score() for name, found in verdicts.items()}

    def _write(self, result: Result, log: MetricsLog | None) -> None:
        """The result comes last, as it marks the run as finished."""
        assert log is not None
        for split, scores in result.scores.items():
            for name, score in scores.items():
                log.write("score", len(self.sampler), result.epoch, split=split, procedure=name, **asdict(score))
        log.sync()
        save(self.model, result.checkpoint)
        write_config(self.config, self.folder)
        result.write()
        (self.folder / CHECKPOINT_FILE).unlink()


def train(*, resume: str | Path | None = None, **settings: Any) -> Result:
    """Train a model, save it, and score it on held-out images that have chosen nothing.

    The keyword arguments are the fields of `fgvc_fast.config.TrainConfig`; the recipe completes them. `data` may also
    be a torch `Dataset` of (image, label), or several by split name. Under `torchrun`, every rank must make the call.

    Args:
        resume: The folder of an unfinished run, which goes on with its own settings.

    Raises:
        InputError: A setting, the data or the output folder cannot be used. This comes before the first step.
        FloatingPointError: A loss stopped being finite.
        MemoryError: A step does not fit.
    """
    began = time.perf_counter()
    config, dataset = _read_data(_settings_to_resume(Path(resume).expanduser(), settings) if resume else settings)
    runtime = Runtime.choose(config)
    with runtime.activate(), Ranks.join(runtime.device) as ranks, ExitStack() as held, memory_advice(MEMORY_ADVICE):
        return Run(config, dataset, runtime, ranks, held).complete(began)
