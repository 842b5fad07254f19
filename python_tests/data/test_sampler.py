from collections import Counter

import pytest

from fgvc_fast.data import EpochSampler
from fgvc_fast.validation import InputError

UNEVEN = [0] + [1] * 6 + [2] * 5


@pytest.mark.parametrize("batch_size", [1, 4, 11, 30])
def test_an_epoch_has_every_image_in_full_batches(batch_size):
    sampler = EpochSampler(UNEVEN, batch_size)
    batches = list(sampler)
    assert len(batches) == len(sampler)
    assert {len(batch) for batch in batches} == {batch_size}
    assert {index for batch in batches for index in batch} == set(range(12))


@pytest.mark.parametrize("batch_size", [4, 6, 16])
def test_pairs_from_uneven_classes(batch_size):
    sampler = EpochSampler(UNEVEN, batch_size, images_per_class=2, epochs=5)
    batches = list(sampler)
    assert len(batches) == len(sampler)
    assert {index for batch in batches for index in batch} == set(range(12))
    for batch in batches:
        labels = [UNEVEN[index] for index in batch]
        assert len(batch) == batch_size
        assert labels[::2] == labels[1::2]
        assert len(set(labels)) == min(batch_size // 2, 3)
        assert all(a != b or UNEVEN[a] == 0 for a, b in zip(batch[::2], batch[1::2], strict=True))


def test_an_epoch_of_pairs_sees_nearly_every_image():
    labels = [label for label in range(20) for _ in range(30)]
    assert len(Counter(index for batch in EpochSampler(labels, 16, images_per_class=2) for index in batch)) > 580


@pytest.mark.parametrize("images_per_class", [None, 2])
def test_the_order_follows_the_seed_and_the_epoch(images_per_class):
    def order(seed):
        return list(EpochSampler(UNEVEN, 4, images_per_class=images_per_class, epochs=2, seed=seed))

    assert order(0) == order(0) != order(1)
    assert order(0)[:3] != order(0)[3:]


@pytest.mark.parametrize("batch_size", [2, 5])
def test_a_batch_size_that_cannot_hold_pairs_is_refused(batch_size):
    with pytest.raises(InputError, match=f"multiple of 2 from 4 up, got {batch_size}"):
        EpochSampler(UNEVEN, batch_size, images_per_class=2)


@pytest.mark.parametrize("images_per_class", [None, 2])
def test_ranks_divide_the_same_batches_from_any_step_on(images_per_class):
    def sampler(**place):
        return EpochSampler(UNEVEN, 8, images_per_class=images_per_class, epochs=3, **place)

    for start in range(7):
        parts = [sampler(rank=rank, ranks=2).batches(start) for rank in range(2)]
        assert [first + second for first, second in zip(*parts, strict=True)] == list(sampler())[start:]


def test_every_pass_of_every_rank_holds_pairs_of_two_classes():
    for rank in range(2):
        for batch in EpochSampler(UNEVEN, 16, images_per_class=2, epochs=9, rank=rank, ranks=2, accumulate=2):
            for a, also_a, b, also_b in ([UNEVEN[index] for index in half] for half in (batch[:4], batch[4:])):
                assert a == also_a != b == also_b
    with pytest.raises(InputError, match="multiple of 8 from 16 up, got 12"):
        EpochSampler(UNEVEN, 12, images_per_class=2, ranks=2, accumulate=2)
