"""The order of training images."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from torch.utils.data import Sampler

from fgvc_fast.data.dataset import indices_by_class
from fgvc_fast.validation import InputError


class EpochSampler(Sampler[list[int]]):
    """Batches of indices for `epochs` epochs, each a function of the seed and the epoch's number alone.

    Every batch is full, so shapes never change: an epoch has ceil(images / batch_size) batches and repeats a few
    images to fill the last. With `images_per_class`, a batch holds that many images of each of its classes, which
    are distinct where the data have enough classes.
    """

    def __init__(
        self,
        labels: Sequence[int],
        batch_size: int,
        *,
        images_per_class: int | None = None,
        epochs: int = 1,
        seed: int = 0,
    ) -> None:
        if images_per_class and (batch_size % images_per_class or batch_size < 2 * images_per_class):
            raise InputError(
                f"this model takes {images_per_class} images each of two or more classes in a batch, so batch_size "
                f"must be a multiple of {images_per_class} from {2 * images_per_class} up, got {batch_size}"
            )
        self.labels = labels
        self.batch_size = batch_size
        self.images_per_class = images_per_class
        self.epochs = epochs
        self.seed = seed
        self.steps_per_epoch = math.ceil(len(labels) / batch_size)

    def __len__(self) -> int:
        return self.epochs * self.steps_per_epoch

    def __iter__(self) -> Iterator[list[int]]:
        for epoch in range(self.epochs):
            generator = np.random.default_rng((self.seed, epoch))
            if self.images_per_class:
                yield from self._grouped(generator, self.images_per_class)
            else:
                order = generator.permutation(len(self.labels))
                yield from np.resize(order, (self.steps_per_epoch, self.batch_size)).tolist()

    def _grouped(self, generator: np.random.Generator, per_class: int) -> Iterator[list[int]]:
        classes = indices_by_class(self.labels)
        queues = [itertools.cycle(generator.permutation(members).tolist()) for members in classes]
        unseen = np.array([len(members) for members in classes], dtype=float)
        groups = self.batch_size // per_class
        for _ in range(self.steps_per_epoch):
            # Drawing by what each class has left makes an epoch cover nearly every image once.
            weights = unseen.clip(min=1e-3)
            chosen = generator.choice(len(classes), min(groups, len(classes)), replace=False, p=weights / weights.sum())
            chosen = np.resize(chosen, groups)
            np.subtract.at(unseen, chosen, per_class)
            yield [next(queues[label]) for label in chosen for _ in range(per_class)]
