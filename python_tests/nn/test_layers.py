import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fgvc_fast import nn


def test_multi_excitation_matches_hawkeye(golden):
    case = golden("multi_excite")
    layer = nn.MultiExcitation(16, 2, reduction=4).double()
    layer.load_state_dict({name: case[name] for name in ("w1", "b1", "w2", "b2")})
    assert_close(layer(case["x"]), case["out"])
    assert_close(layer.excite(case["x"], "max"), case["out"].amax((3, 4)))


def test_bilinear_pool_matches_hawkeye_and_cal(golden):
    single, double = golden("bilinear_pool"), golden("attention_pool")
    assert_close(nn.BilinearPool()(single["x"]), single["out"])
    assert_close(nn.BilinearPool(1e-6)(double["attention"], double["x"]), double["out"])


def test_cross_channel_max_pool_gives_the_last_groups_the_extra_channels():
    assert nn.CrossChannelMaxPool(2)(torch.arange(5.0).view(1, 5, 1, 1)).flatten().tolist() == [1, 4]


def test_eca_matches_eca_net(golden):
    case = golden("eca")
    layer = nn.ECA(8, 5).double()
    layer.load_state_dict({"filter": case["filter"]})
    out = layer(case["x"].requires_grad_())
    assert_close(out, case["out"])
    assert_close(torch.autograd.grad(out, case["x"], case["grad_out"])[0], case["grad_x"])


def test_eca_sizes_for_resnet50():
    assert [len(nn.ECA(channels).filter) for channels in (256, 512, 1024, 2048)] == [5, 5, 5, 7]


def test_split_attention_starts_as_its_convolution():
    conv, x = torch.nn.Conv2d(8, 12, 1, bias=False), torch.randn(3, 8, 4, 5)
    assert_close(nn.SplitAttention(conv, 4)(x), conv(x))


def test_split_attention_equals_the_weighted_sum_of_its_branches():
    layer = nn.SplitAttention(torch.nn.Conv2d(8, 12, 1, bias=False), 4).double()
    torch.nn.init.normal_(layer.excite)
    x = torch.randn(3, 8, 4, 5, dtype=torch.float64, requires_grad=True)
    branches = torch.stack([F.conv2d(h, w) for h, w in zip(x.chunk(4, 1), layer.weight.chunk(4, 1), strict=True)], 1)
    scores = (layer.squeeze(branches.sum(1).mean((2, 3))) @ layer.excite.T / 2).tanh()  # 4 hidden units
    expected = (4 * scores.view(3, 4, 12, 1, 1).softmax(1) * branches).sum(1)
    out, inputs = layer(x), [x, *layer.parameters()]
    assert_close(out, expected)
    assert_close(torch.autograd.grad(out.square().sum(), inputs), torch.autograd.grad(expected.square().sum(), inputs))
    assert out.is_contiguous(memory_format=torch.channels_last)


def test_split_attention_has_a_bounded_gain_on_an_unusual_image():
    conv = torch.nn.Conv2d(32, 4, 1, bias=False)
    torch.nn.init.zeros_(conv.weight)
    conv.weight.data[:, 0] = 1  # only the first branch contributes
    layer = nn.SplitAttention(conv, 32).eval()
    torch.nn.init.ones_(layer.squeeze[0].weight)
    layer.excite.data[:4] = 1  # and it is favoured
    assert 1 < layer(torch.full((1, 32, 2, 2), 1e4)).max() / 1e4 < 3


def test_vector_batch_norm_uses_running_statistics_for_one_image():
    layer, x = nn.VectorBatchNorm(3), torch.randn(4, 3)
    assert_close(layer(x), F.batch_norm(x, None, None, training=True))
    assert_close(layer(x[:1]), layer.eval()(x)[:1])


def test_anchors_and_nms_match_nts_net(golden):
    case = golden("anchor_nms")
    boxes = nn.AnchorGrid()(448, [(14, 14), (7, 7), (4, 4)])
    assert torch.equal(boxes, case["boxes"].long())
    assert torch.equal(nn.AnchorNMS(6)(case["scores"], boxes), case["indices"])


def test_anchors_scale_with_the_image():
    boxes = nn.AnchorGrid()(224, [(7, 7), (4, 4), (2, 2)])
    assert len(boxes) == 426
    assert boxes[0].tolist() == [3, -3, 28, 34]


def test_crop_regions_matches_nts_net(golden):
    case = golden("crop_regions")
    assert_close(nn.CropRegions(7)(case["images"], case["boxes"]), case["out"])


def test_patch_selection_matches_transfg(golden):
    case = golden("attention_rollout")
    assert torch.equal(nn.PatchSelection()(list(case["queries"]), list(case["keys"])), case["best_patch"])


@pytest.mark.parametrize("prefix", [1, 2])
@pytest.mark.parametrize("residual", [0.0, 0.5])
def test_patch_selection_never_picks_a_prefix_token(prefix, residual):
    queries, keys = torch.ones(1, 2, prefix + 9, 4), torch.zeros(1, 2, prefix + 9, 4)
    keys[:, :, :prefix], keys[:, :, prefix + 5] = 2, 1
    select = nn.PatchSelection(prefix, rows=range(prefix), residual=residual)
    assert select([queries] * 3, [keys] * 3).tolist() == [[5, 5]]
