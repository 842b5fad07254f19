"""A saved model's accuracy on labelled images, by image, by class and by pair of classes."""

import copy
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from fgvc_fast.config import Precision, TrainConfig
from fgvc_fast.data import DataSet, ImageSet, Sample, list_dataset
from fgvc_fast.data.checks import without_copies
from fgvc_fast.data.dataset import split_of
from fgvc_fast.data.readers import Source, prepare_splits
from fgvc_fast.devices import memory_advice
from fgvc_fast.engine.folder import RESULT_FILE, stored_data
from fgvc_fast.engine.result import open_result
from fgvc_fast.engine.runtime import Runtime
from fgvc_fast.engine.scoring import STANDARD, Score, judge, procedures_of
from fgvc_fast.engine.selection import data_digest, with_watched_split
from fgvc_fast.models import Model, load
from fgvc_fast.models.saved import MODEL_FILE, model_file
from fgvc_fast.validation import InputError, build_settings, check_name

FORMAT_VERSION = 1


class ScoredImage(NamedTuple):
    """An image, its class, the predicted class, and the probability of the latter."""

    sample: Sample
    label: str
    predicted: str
    probability: float


class ClassAccuracy(NamedTuple):
    """Top-1 accuracy in percent over a class's images."""

    label: str
    top1: float
    images: int


class Confusion(NamedTuple):
    """How many images of the class `label` were taken for `predicted`."""

    label: str
    predicted: str
    images: int


@dataclass(frozen=True)
class Evaluation:
    """How a model did on one split.

    Attributes:
        split: Its name.
        score: Top-1 and top-5 accuracy over all images.
        images: Each image's result, in the data's order.
        per_class: The classes that have images, the least accurate first.
        confusions: Every pair of classes that was confused, the most frequent first.
    """

    split: str
    score: Score
    images: list[ScoredImage]
    per_class: list[ClassAccuracy]
    confusions: list[Confusion]

    @property
    def top1(self) -> float:
        """Top-1 accuracy in percent."""
        return self.score.top1

    @property
    def top5(self) -> float:
        """Top-5 accuracy in percent."""
        return self.score.top5

    @property
    def mean_per_class(self) -> float:
        """The mean of the classes' top-1 accuracies, which FGVC-Aircraft and Flowers-102 are scored by."""
        return fmean(row.top1 for row in self.per_class)

    def record(self) -> dict[str, Any]:
        """All of it as plain values, for JSON."""
        predictions = [
            {"file": str(sample.source) if isinstance(sample.source, Path) else None}
            | {"label": label, "predicted": predicted, "probability": probability}
            for sample, label, predicted, probability in self.images
        ]
        return {
            "format_version": FORMAT_VERSION,
            "split": self.split,
            **vars(self.score),
            "mean_per_class": self.mean_per_class,
            "per_class": [row._asdict() for row in self.per_class],
            "confusions": [row._asdict() for row in self.confusions],
            "predictions": predictions,
        }


def _summarize(split: str, score: Score, images: list[ScoredImage]) -> Evaluation:
    sizes = Counter(image.label for image in images)
    pairs = Counter((image.label, image.predicted) for image in images)  # sparse, however many classes there are
    per_class = [ClassAccuracy(label, 100 * pairs[label, label] / size, size) for label, size in sizes.items()]
    confusions = [Confusion(*pair, count) for pair, count in pairs.most_common() if pair[0] != pair[1]]
    return Evaluation(split, score, images, sorted(per_class, key=lambda row: row.top1), confusions)


class _Origin(NamedTuple):
    """The run that made a model. Release 0.1.0 recorded no digest."""

    config: TrainConfig
    data_digest: str | None


def _read_origin(file: Path) -> _Origin | None:
    if file.name != MODEL_FILE or not file.with_name(RESULT_FILE).is_file():
        return None
    with open_result(file.parent) as result:
        return _Origin(build_settings(TrainConfig, result["config"], "setting"), result.get("data_digest"))


def _read_data(data: Source, run: _Origin | None, split: str | None) -> DataSet:
    """The data as they are listed. A run's own, wherever they lie now, are divided as the run divided them."""
    if run is None:
        if data is None:
            raise InputError("give data: no run's result.json lies beside this model to say what it was trained on")
        return list_dataset(data)
    config = run.config
    listed = list_dataset(stored_data(config) if data is None else data)
    in_place = data is None or (
        isinstance(data, str | Path) and config.data and Path(data).expanduser().resolve() == config.data.resolve()
    )
    with suppress(InputError):  # data that no run could train on
        divided, watched = with_watched_split(prepare_splits(listed, config.holdout), config)
        same = in_place if run.data_digest is None else run.data_digest == data_digest(divided, watched)
        hidden = listed.held_out.keys() - divided.held_out  # by `holdout`
        if same and split not in hidden:
            return divided
    if not in_place:
        return listed
    if not listed.held_out:
        raise InputError(
            f"the images in {config.data} have changed since the run, so those that it held out cannot be told from "
            "those that it learnt; give other data"
        )
    return without_copies(listed, keep=listed.is_published)


def _match_classes(samples: list[Sample], names: list[str], model: Model[Any]) -> list[Sample]:
    """The samples with the model's labels for their classes' names."""
    label_of = {name: label for label, name in enumerate(model.classes)}
    for label in sorted({sample.label for sample in samples}):
        check_name("class for this model", names[label], label_of)
    return [sample._replace(label=label_of[names[sample.label]]) for sample in samples]


def evaluate(
    model: Model[Any] | str | Path,
    data: Source = None,
    *,
    split: str | None = None,
    procedure: str = STANDARD,
    batch_size: int | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    cache: str | Path | None = None,
) -> Evaluation:
    """Score a model on labelled images. Their classes may be any of the model's, and are matched by name.

    Args:
        model: A model, a saved one, or the folder of its run. A model is left as it is.
        data: Whatever `train` takes. Without it, the data of the model's run.
        split: test, validation or train. Without it, the first that there is; data without splits are scored whole.
        procedure: Another inference procedure of the model, such as CAL's 8_views.
        batch_size: Images in a pass. Without it, the run's.
        device: Such as cpu or cuda:1. Without it, a GPU if there is one.
        precision: As for `train`. Without it, the run's.
        cache: Folder for the decoded images.
    """
    if isinstance(model, Model):
        model, run = copy.deepcopy(model).eval(), None
    else:
        file = model_file(model)
        model, run = load(file), _read_origin(file)
    given = {"batch_size": batch_size, "device": device, "precision": precision, "cache": cache}
    trained = run.config if run else TrainConfig()
    settings = {"batch_size": trained.batch_size // trained.accumulate, "precision": trained.precision}
    config = build_settings(TrainConfig, settings | {k: v for k, v in given.items() if v is not None}, "setting")
    runtime, procedures = Runtime.choose(config), procedures_of(model)
    check_name("procedure", procedure, procedures)

    split = split and (split_of(split) or split)
    dataset = _read_data(data, run, split)
    splits = dict(reversed(dataset.splits.items())) if dataset.held_out else {"all": dataset.train}
    split = split or next(iter(splits))
    check_name("split", split, splits)
    samples = _match_classes(splits[split], dataset.classes, model)
    with runtime.activate(), memory_advice("lower batch_size"):
        images = ImageSet(
            samples, model.preprocessing, device=runtime.device, workers=runtime.workers, cache=config.cache
        )
        model.to(runtime.device).to(memory_format=torch.channels_last)
        verdicts = judge({procedure: procedures[procedure]}, images, config.batch_size, runtime)[procedure]
    rows = zip(samples, verdicts.predicted.tolist(), verdicts.probability.tolist(), strict=True)
    names = model.classes
    scored = [ScoredImage(sample, names[sample.label], names[best], probability) for sample, best, probability in rows]
    return _summarize(split, verdicts.score(), scored)
