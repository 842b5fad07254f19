import math

import pytest
import torch
from torch.testing import assert_close

from fgvc_fast import nn, ops


@pytest.mark.parametrize(
    ("name", "loss", "inputs"),
    [
        ("npair_loss", nn.NPairLoss(include_self=True), ("features", "labels")),
        ("contrastive_loss", nn.ContrastiveLoss(), ("features", "labels")),
        ("hinge_ranking", nn.RankingLoss("hinge"), ("scores", "part_losses")),
    ],
)
def test_value_and_gradient_match_the_public_implementation(golden, name, loss, inputs):
    case = golden(name)
    value = loss(case[inputs[0]].requires_grad_(), case[inputs[1]])
    assert_close(value, case["loss"])
    assert_close(torch.autograd.grad(value, case[inputs[0]])[0], case["grad"])


def test_c3s_matches_cross_x(golden):
    case = golden("c3s")
    assert_close(nn.CrossSemanticLoss()(case["features"]), case["loss"])


def test_pairwise_distances_are_squared():
    assert_close(nn.PairwiseDistances()(torch.tensor([[0.0, 0.0]]), torch.tensor([[3.0, 4.0]])), torch.tensor([[25.0]]))


def test_bpr_is_the_log_loss_of_each_ordered_pair_and_ignores_padding():
    scores, losses = torch.tensor([[2.0, 0.5, 9.0]]), torch.tensor([[0.1, 0.7, 5.0]])
    value = nn.RankingLoss("bpr")(scores, losses, torch.tensor([[True, True, False]]))
    assert value.item() == pytest.approx(math.log(1 + math.exp(-1.5)))


def test_distillation():
    student, teacher = torch.zeros(2, 2), torch.tensor([[0.75, 0.25]] * 2).log()
    assert nn.DistillationLoss()(student, teacher).item() == pytest.approx(math.log(2))
    soft = nn.DistillationLoss(soft=True, temperature=2)(student, 2 * teacher)
    assert soft.item() == pytest.approx(4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5)), rel=1e-5)


def test_channel_mask_hides_a_random_half_of_every_group(device):
    loss, sizes = nn.MutualChannelLoss(23, 7).to(device), ops.group_sizes(23, 7)
    masks = torch.stack([loss.draw_mask() for _ in range(600)])
    for size, group in zip(sizes, masks.split(sizes, 1), strict=True):
        assert (group.sum(1) == size - size // 2).all()
        assert (group.mean(0) - (size - size // 2) / size).abs().max() < 0.1


def test_mutual_channel_loss_masks_only_in_training():
    x, target = torch.randn(3, 23, 5, 9), torch.tensor([0, 3, 6])
    unmasked = ops.mutual_channel_loss(x, target, 7)
    assert_close(nn.MutualChannelLoss(23, 7).eval()(x, target), unmasked)
    assert_close(nn.MutualChannelLoss(23, 7, masked=False)(x, target), unmasked)
    discriminality, diversity = nn.MutualChannelLoss(23, 7)(x, target)
    assert discriminality != unmasked[0]
    assert_close(diversity, unmasked[1])


def test_mutual_channel_loss_needs_a_channel_per_class():
    with pytest.raises(ValueError, match="7"):
        nn.MutualChannelLoss(5, 7)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, labels: nn.NPairLoss()(x, labels),
        lambda x, labels: nn.ContrastiveLoss()(x[:, 0], labels),
        lambda x, labels: nn.CrossSemanticLoss()(x),
    ],
)
def test_zero_features_give_a_finite_loss(loss):
    x = torch.zeros(4, 2, 8, requires_grad=True)
    value = loss(x, torch.tensor([0, 0, 1, 1]))
    assert value.isfinite()
    assert torch.autograd.grad(value, x)[0].isfinite().all()
