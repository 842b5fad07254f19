"""The order of training images."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from torch.utils.data import Sampler

from fgvc_fast.config import divide_batch
from fgvc_fast.data.dataset import indices_by_class
from fgvc_fast.validation import InputError, check_range


class EpochSampler(Sampler[list[int]]):
    """Batches of indices for `epochs` epochs, each a function of the seed and the epoch's number alone.

    Every batch is full, so shapes never change: an epoch has ceil(images / batch_size) batches and repeats a few
    images to fill the last. With `images_per_class`, a batch holds that many images of each of its classes, which
    are distinct where the data have enough classes.

    `batch_size` counts all `ranks` together, and this sampler yields the consecutive part of each batch that is
    `rank`'s, so the batches do not depend on the number of ranks. Each part divides into `accumulate` passes, and no
    pass splits a class's group.
    """

    def __init__(
        self,
        labels: Sequence[int],
        batch_size: int,
        *,
        images_per_class: int | None = None,
        epochs: int = 1,
        seed: int = 0,
        rank: int = 0,
        ranks: int = 1,
        accumulate: int = 1,
    ) -> None:
        check_range(0, ranks - 1, rank=rank)
        pass_size = divide_batch(batch_size, ranks, accumulate)
        if images_per_class and (pass_size % images_per_class or pass_size < 2 * images_per_class):
            unit = images_per_class * ranks * accumulate
            raise InputError(
                f"this model takes {images_per_class} images each of two or more classes in a pass, so batch_size "
                f"must be a multiple of {unit} from {2 * unit} up, got {batch_size}"
            )
        self.part = slice(rank * batch_size // ranks, (rank + 1) * batch_size // ranks)
        self.labels = labels
        self.batch_size = batch_size
        self.images_per_class = images_per_class
        self.epochs = epochs
        self.seed = seed
        self.steps_per_epoch = math.ceil(len(labels) / batch_size)

    def __len__(self) -> int:
        return self.epochs * self.steps_per_epoch

    def __iter__(self) -> Iterator[list[int]]:
        return self.batches()

    def batches(self, start: int = 0) -> Iterator[list[int]]:
        """This rank's part of each batch from the one numbered `start` on."""
        first_epoch, skipped = divmod(start, self.steps_per_epoch)
        return (batch[self.part] for batch in itertools.islice(self._whole_batches(first_epoch), skipped, None))

    def _whole_batches(self, first_epoch: int) -> Iterator[list[int]]:
        for epoch in range(first_epoch, self.epochs):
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
