"""The references use reformulations. Here they meet the formulas as the papers write them, in float64."""

import itertools

import pytest
import torch
from torch.nn import functional as F

from fgvc_fast import ops
from fgvc_fast.testing import cases
from fgvc_fast.testing.cases import randn
from fgvc_fast.testing.comparison import run


def assert_same(ours, literal, arguments):
    torch.testing.assert_close(run(ours, arguments), run(literal, arguments), rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("pool", [None, "avg", "max"])
def test_complementary_excitation_squeezes_what_is_left(pool):
    def literal(x, *weights):
        maps = []
        for w1, b1, w2, b2 in zip(*weights, strict=True):
            gate = F.linear(F.linear(x.mean((2, 3)), w1, b1).relu(), w2, b2).sigmoid()[..., None, None]
            maps.append(gate * x)
            x = (1 - gate) * x
        stack = torch.stack(maps, 1)
        return stack if pool is None else stack.mean((3, 4)) if pool == "avg" else stack.amax((3, 4))

    case = cases.excite((2, 6, 3, 4), 3, 4, complementary=True, pool=pool)
    assert_same(case, literal, case.make())


def test_uneven_groups():
    assert ops.group_sizes(512, 200) == [2] * 88 + [3] * 112

    def literal(x, target, classes):
        groups = x.flatten(2).split([3, 3, 3, 3, 3, 4, 4], 1)
        logits = torch.stack([group.amax(1).mean(1) for group in groups], 1)
        shortfalls = [1 - group.softmax(2).amax(1).sum(1) / group.shape[1] for group in groups]
        return F.cross_entropy(logits, target), torch.stack(shortfalls).mean()

    case = cases.mutual_channel((3, 23, 5, 9), 7, masked=False)
    assert_same(case, literal, case.make())


@pytest.mark.parametrize(
    ("metric", "literal"),
    [
        ("euclidean", lambda x, y: (x[:, None] - y).square().sum(2)),
        ("cosine", lambda x, y: 1 - F.cosine_similarity(x[:, None], y, dim=2)),
        ("dot", lambda x, y: -(x[:, None] * y).sum(2)),
    ],
)
def test_distances(metric, literal):
    case = cases.distances(metric, 5, 4, 6)
    assert_same(case, literal, case.make())
    assert_same(case, lambda x: literal(x, x), case.make()[:1])


def test_npair_sums_over_all_triples():
    def literal(features, labels):
        items = list(itertools.product(range(len(labels)), range(features.shape[1])))
        total = 0
        for anchor in items:
            sets = {key: [] for key in itertools.product((True, False), repeat=2)}  # (same branch, same class)
            for other in items:
                if other != anchor:
                    key = other[1] == anchor[1], bool(labels[other[0]] == labels[anchor[0]])
                    sets[key].append(features[anchor] @ features[other])
            middle, far = sets[True, False] + sets[False, True], sets[False, False]
            for positives, negatives in ((sets[True, True], middle + far), (middle, far)):
                total += sum(torch.log(1 + sum((n - p).exp() for n in negatives)) for p in positives)
        return total / len(items)

    assert_same(cases.npair((5, 2, 3), metric="dot"), literal, (randn(5, 2, 3), torch.tensor([0, 1, 0, 2, 1])))


def test_crops_are_padded_slices_resized():
    def literal(images, boxes, size):
        padded = F.pad(images, (20,) * 4)
        slices = [padded[:, :, y0:y1, x0:x1] for x0, y0, x1, y1 in (boxes[0] + 20).tolist()]
        return torch.stack([F.interpolate(each, size, mode="bilinear", align_corners=True) for each in slices], 1)

    case = cases.crop((1, 2, 13, 17), 8, 9)
    assert_same(case, literal, case.make())


def test_rollout_is_rows_of_the_matrix_chain():
    def literal(queries, keys):
        chain = identity = torch.eye(9, dtype=torch.float64)
        for q, k in zip(queries, keys, strict=True):
            chain = (0.7 * (q @ k.mT / 2).softmax(3) + 0.3 * identity) @ chain
        return chain[:, :, [0, 4]].mean(2).detach()

    case = cases.rollout(3, (2, 2, 9, 4), rows=(0, 4), residual=0.3)
    assert_same(case, literal, case.make())
