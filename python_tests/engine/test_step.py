import copy
import os
from dataclasses import replace

import pytest
import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.testing import assert_close

import fgvc_fast
from fgvc_fast.config import Phase, TrainConfig
from fgvc_fast.engine import runtime as runtime_module
from fgvc_fast.engine import step as step_module
from fgvc_fast.engine.compilation import compiler_settings
from fgvc_fast.engine.runtime import Runtime
from fgvc_fast.engine.step import TrainStep

TARGETS = torch.tensor([0, 1, 0, 2])


def objective_of(name, backbone="test_resnet"):
    return fgvc_fast.create_model(name, 3, backbone=backbone, pretrained=False, image_size=64).objective()


def step_of(objective, cuda_graphs=False, **settings):
    config = TrainConfig(**{"device": "cpu", "precision": "float32", "optimizer": "sgd", "lr": 0.1, **settings})
    return TrainStep(objective, config, Phase(), replace(Runtime.choose(config), cuda_graphs=cuda_graphs))


@pytest.mark.parametrize(
    ("capability", "triton", "dtype", "compiled"),
    [
        ((6, 1), True, torch.float32, False),
        ((7, 5), True, torch.float16, True),
        ((8, 0), True, torch.bfloat16, True),
        ((8, 0), False, torch.bfloat16, False),
    ],
)
def test_the_defaults_are_ones_that_the_card_can_run(capability, triton, dtype, compiled, monkeypatch):
    monkeypatch.setattr(runtime_module, "open_device", lambda name: torch.device("cuda:0"))
    monkeypatch.setattr(runtime_module, "find_spec", lambda name: triton)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    runtime = Runtime.choose(TrainConfig())
    assert (runtime.dtype, runtime.compile, runtime.cuda_graphs) == (dtype, compiled, compiled)


def test_accumulation_makes_the_update_of_the_whole_batch():
    whole, images = objective_of("plain", "test_vit"), torch.randn(2, 4, 3, 64, 64)  # no BatchNorm
    divided = copy.deepcopy(whole)
    steps = step_of(whole, clip_grad_norm=1), step_of(divided, clip_grad_norm=1, accumulate=2)
    for batch in images:
        assert_close(*(step(batch, TARGETS) for step in steps))
    assert_close(divided.state_dict(), whole.state_dict())


def test_running_centres_move_once_a_step_however_many_passes_show_their_class():
    objective = objective_of("cal")
    step_of(objective, accumulate=2)(torch.randn(1, 3, 64, 64).expand(4, -1, -1, -1), TARGETS)
    assert objective.centres.norm(dim=1).tolist() == pytest.approx([0.05] * 3, rel=1e-3)  # the rate, of a unit vector


@pytest.mark.parametrize("accumulate", [1, 2])
def test_nothing_is_read_from_memory_that_a_cuda_graph_would_have_reused(monkeypatch, accumulate):
    """No GPU is involved: each new pass fills the outputs and gradients of the one before with NaN."""
    plain, pool = objective_of("cal"), []
    reused = copy.deepcopy(plain)
    for parameter in reused.parameters():
        parameter.register_hook(lambda gradient: pool.append(gradient.untyped_storage()))
    outputs = lambda step: (step.loss, *step.losses.values(), step.observed[0])  # noqa: E731
    reused.register_forward_hook(lambda _, __, step: pool.extend(t.untyped_storage() for t in outputs(step)))
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", lambda: [storage.fill_(255) for storage in pool])

    results = []
    for objective in (plain, reused):
        torch.manual_seed(0)
        step = step_of(objective, cuda_graphs=True, accumulate=accumulate)
        results.append([step(torch.randn(4, 3, 64, 64), TARGETS) for _ in range(2)])
    assert_close(*results)
    assert_close(reused.state_dict(), plain.state_dict())


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_float16_skips_a_step_that_overflows_and_then_learns_as_float32_does(optimizer):
    exact, images = objective_of("plain", "test_vit"), torch.randn(4, 3, 64, 64)
    half, start = copy.deepcopy(exact), copy.deepcopy(exact.state_dict())
    settings = {"optimizer": optimizer, "lr": 1e-3, "clip_grad_norm": 1}
    exact_step, half_step = step_of(exact, **settings), step_of(half, precision="float16", **settings)

    half_step.scaler.load_state_dict(half_step.scaler.state_dict() | {"scale": 2.0**40})
    half_step(images, TARGETS)
    assert_close(half.state_dict(), start, rtol=0, atol=0)
    assert not any(tensor.any() for tensor in half_step.optimizer_state().values())

    half_step.scaler.update(1024.0)
    losses = [[step(images, TARGETS)["cross_entropy"].item() for _ in range(2)] for step in (exact_step, half_step)]
    assert losses[1][0] - losses[1][1] == pytest.approx(losses[0][0] - losses[0][1], rel=0.1)


def test_float16_that_skips_every_step_is_an_error(train, during_step):
    def spoil(train_step):
        train_step.scaler.load_state_dict(train_step.scaler.state_dict() | {"scale": 2.0**-12})
        train_step.parameters["classifier.bias"].register_hook(lambda gradient: gradient * torch.nan)

    during_step(1, spoil)
    with pytest.raises(FloatingPointError, match="not finite at any loss scale"):
        train(precision="float16")


def test_one_graph_serves_each_image_size_whatever_the_rates_passes_and_validation(train, monkeypatch):
    graphs, compile = [], torch.compile

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda module, **options: compile(module, backend=count, **options))
    train(compile=True, epochs=4, accumulate=2, validate_every=1, image_scales=[0.5, 1])
    assert len(graphs) == 2


def test_compiled_code_is_kept_in_the_users_cache_under_the_ops_source(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    default = cache_dir()
    with compiler_settings(TrainConfig()):
        assert cache_dir() == str(tmp_path / "cache" / "fgvc_fast" / "compiled")
        tag = torch.compiler.config.cache_key_tag
    assert cache_dir() == default

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "chosen"))
    monkeypatch.setattr(fgvc_fast.ops, "__file__", step_module.__file__)
    with compiler_settings(TrainConfig()):
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "chosen")
        assert torch.compiler.config.cache_key_tag != tag


@pytest.mark.parametrize(
    ("name", "backbone", "trains"),
    [
        ("plain", "test_resnet", ("layer3", "layer4")),
        ("nts_net", "test_resnet", ("layer3", "layer4")),
        ("plain", "test_convnext", ("stages.2", "stages.3", "head")),
        ("cse", "test_convnext", ("stages_2", "stages_3")),
    ],
)
def test_frozen_stages_keep_their_weights_and_statistics(name, backbone, trains):
    objective = objective_of(name, backbone)
    before, step = copy.deepcopy(objective.model.state_dict()), step_of(objective, frozen_stages=2)
    step(torch.randn(4, 3, 64, 64), TARGETS)
    changed = [key for key, value in objective.model.state_dict().items() if not torch.equal(value, before[key])]
    stages = {next((stage for stage in trains if stage in key), key) for key in changed if "backbone" in key}
    assert stages == set(trains)


def test_frozen_statistics_leave_the_weights_and_the_new_layers_training():
    objective = objective_of("mc_loss")
    before = copy.deepcopy(objective.model.state_dict())
    step_of(objective, frozen_statistics=True)(torch.randn(4, 3, 64, 64), TARGETS)
    changed = {key for key, value in objective.model.state_dict().items() if not torch.equal(value, before[key])}
    assert {key for key in changed if "running_mean" in key} == {"head.2.running_mean", "head.4.running_mean"}
    assert "backbone.net.bn1.weight" in changed


def test_a_backbone_without_stages_cannot_freeze_them():
    with pytest.raises(ValueError, match="no early stages to freeze"):
        step_of(objective_of("plain", "test_vit"), frozen_stages=1)
