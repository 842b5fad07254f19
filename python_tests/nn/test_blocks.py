import copy

import pytest
import timm
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fgvc_fast import create_model
from fgvc_fast.nn import ECA, fuse_blocks
from fgvc_fast.ops.conv2d import has_kernel

SMALL = {"layers": (1, 2, 1, 1), "zero_init_last": False, "num_classes": 5}
NETWORKS = {
    "basic": ("resnet18", {}),
    "grouped, with SE and a deep stem": ("seresnext26d_32x4d", {}),
    "timm's ECA": ("ecaresnet26t", {}),
    "another norm": ("resnet18", {"norm_layer": "groupnorm"}),
    "another activation": ("resnet18", {"act_layer": nn.SiLU}),
    "another attention": ("resnet18", {"block_args": {"attn_layer": "cbam"}}),
    "blur pooling": ("resnetblur18", {}),
    "stochastic depth": ("resnet18", {"drop_path_rate": 0.5}),
}


def pair(name, device="cpu"):
    architecture, options = NETWORKS[name]
    plain = timm.create_model(architecture, **SMALL, **options).to(device, memory_format=torch.channels_last)
    return plain, fuse_blocks(copy.deepcopy(plain))


def images(device="cpu"):
    return torch.randn(6, 3, 48, 48, device=device).contiguous(memory_format=torch.channels_last)


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.double().norm()).item()


def train_pass(model, x):
    torch.manual_seed(1)
    out = model(x)
    gradients = torch.autograd.grad(out.float().square().sum(), list(model.parameters()))
    return (
        out,
        torch.cat([each.flatten() for each in gradients]),
        torch.cat([b.flatten() for b in model.buffers()] or [out]),
    )


def ops_in(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.key for event in profile.key_averages()}


@pytest.mark.parametrize("name", NETWORKS)
def test_outputs_gradients_and_running_statistics_agree(name, device):
    plain, fused = pair(name, device)
    assert list(fused.state_dict()) == list(plain.state_dict())
    x = images(device)
    out, gradients, state = map(error, train_pass(fused, x), train_pass(plain, x))
    assert max(out, state) < 1e-4
    assert gradients < 1e-2  # one ReLU that rounding flips moves them by about 3e-3; the op's own tests are exact
    with torch.no_grad():
        assert error(fused.eval()(x), plain.eval()(x)) < 1e-5
    assert error(fused(x), plain(x)) < 1e-5


@pytest.mark.parametrize("name", ["basic", "grouped, with SE and a deep stem"])
def test_bfloat16_is_as_close_to_float32_as_torch_is(name, device):
    plain, fused = pair(name, device)
    x = images(device)
    exact = train_pass(copy.deepcopy(plain), x)
    with torch.autocast(device, torch.bfloat16):
        for ours, theirs, truth in zip(train_pass(fused, x), train_pass(plain, x), exact, strict=True):
            assert error(ours, truth) < 1.5 * error(theirs, truth)
    with torch.no_grad():
        truth = plain.eval()(x)
        with torch.autocast(device, torch.bfloat16):
            assert error(fused.eval()(x), truth) < 2 * error(plain(x), truth)


@pytest.mark.parametrize("name", ["basic", "grouped, with SE and a deep stem", "timm's ECA"])
def test_no_separate_pass_is_left(name):
    _, fused = pair(name)
    if name == "basic":
        fused.layer1[0].se = ECA(64)
    called = ops_in(lambda: fused.layer2(fused.layer1(torch.randn(2, 64, 8, 8))))
    assert "fgvc_fast::fused_batch_norm_scale" in called
    assert not called & {"aten::batch_norm", "aten::mean"}


def test_inference_folds_the_norms_and_follows_new_weights():
    plain, fused = (model.eval().requires_grad_(False) for model in pair("basic"))
    x = images()
    with torch.no_grad():
        assert not any("batch_norm" in name for name in ops_in(lambda: fused(x)))
        for model in (plain, fused):
            model.layer2[0].bn1.running_mean += 1
        assert error(fused(x), plain(x)) < 1e-5
        fused.layer3[0].conv1.weight[0, 0] = torch.nan
        assert fused(x).isnan().all()


def test_hooks_still_fire_and_norms_can_be_replaced():
    plain, fused = pair("basic")
    seen = []
    for layer in (fused.layer1[0].bn1, fused.layer1[0].act2, fused.layer2[0].downsample, fused.layer3[0].conv1):
        layer.register_forward_hook(lambda *_: seen.append(1))
    for model in (plain, fused):
        model.layer4[0].bn2 = nn.GroupNorm(2, 512)
    x = images()
    assert error(fused(x), plain(x)) < 1e-4
    assert len(seen) == 4


def test_fusion_can_be_turned_off_and_stays_out_of_exported_graphs():
    plain, fused = pair("basic")
    x = images()
    assert "fgvc_fast" not in str(torch.export.export(fused.eval(), (x,)).graph)
    assert torch.equal(fuse_blocks(fused, ())(x), plain.eval()(x))


def test_compiled_blocks_stay_fused():
    graphs, block = [], pair("basic")[1].layer1[0]
    torch.compile(block, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)(
        torch.randn(2, 64, 4, 4)
    )
    assert "fused_batch_norm_scale" in graphs[0]


@pytest.mark.parametrize("training", [True, False])
def test_torchs_counter_sees_every_convolution(training):
    totals = []
    for model in pair("basic"):
        with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(training):
            train_pass(model, images()) if training else model.eval()(images())
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] > 0


def test_another_norm_keeps_its_second_derivative():
    def penalty_slope(model):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model.conv1.weight)[0]

    x = images()[:2].requires_grad_()
    plain, fused = pair("another norm")
    assert error(penalty_slope(fused), penalty_slope(plain)) < 1e-2


@pytest.mark.parametrize(("name", "backbone"), [("cross_x", "resnet18"), ("bcnn", "vgg11")])
@pytest.mark.skipif(not has_kernel(torch.float32), reason="the convolution kernel does not run on this processor")
def test_our_models_keep_torchs_convolution_class_and_can_be_unfused(name, backbone):
    model = create_model(name, 3, backbone=backbone, pretrained=False, image_size=48)
    assert {type(layer) for layer in model.modules() if isinstance(layer, nn.Conv2d)} == {nn.Conv2d}
    x, results = images(), []
    assert "fgvc_fast::conv2d_forward" in ops_in(lambda: results.append(model(x)))
    called = ops_in(lambda: results.append(fuse_blocks(model, ())(x)))
    assert not [op for op in called if op.startswith(("fgvc_fast::conv2d", "fgvc_fast::fused", "fgvc_fast::max"))]
    assert error(*results) < 1e-3
