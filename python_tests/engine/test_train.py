import json
import shutil

import pytest
import timm
import torch
import yaml
from torch.testing import assert_close
from torchvision.datasets import ImageFolder

import fgvc_fast
from fgvc_fast.config import TrainConfig
from fgvc_fast.data import read_image
from fgvc_fast.engine.folder import run_folder
from fgvc_fast.models import Objective
from fgvc_fast.validation import InputError


def weights(result):
    return fgvc_fast.load(result.checkpoint).state_dict()


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("name", fgvc_fast.list_models())
def test_every_model_trains_through_the_one_loop(train, birds, name, recipe):
    settings = {"backbone": "test_vit"} if name in ("transfg", "trs_deit") else {}
    if name == "baran":
        settings = {"backbone": "resnet14t", "options": {"cardinality": 2, "group_width": 4}}
    result = train(model=name, recipe=recipe, **settings)

    # The saved file alone reproduces the reported score.
    model, files = fgvc_fast.load(result.checkpoint), sorted(birds.glob("test/*/*.png"))
    predicted = model(torch.stack([model.preprocessing(read_image(file)) for file in files])).argmax(1)
    right = [model.classes[label] == file.parent.name for label, file in zip(predicted, files, strict=True)]
    assert result.top1 == pytest.approx(100 * sum(right) / 6)
    assert ("8_views" in result.scores["test"]) == (name == "cal" and recipe == "paper")


def test_it_learns_the_builtin_data(tmp_path, device):
    settings = {"backbone": "test_resnet", "pretrained": False, "epochs": 3, "lr": 3e-3}
    assert fgvc_fast.train(model="cse", device=device, out=tmp_path, **settings).top1 > 80  # chance is 12.5


def test_the_result_file_and_configuration_repeat_the_run(train):
    first = train(model="bcnn", epochs=2)
    record = json.loads(first.checkpoint.with_name("result.json").read_text())
    assert (record["format_version"], record["top1"], record["split"]) == (1, first.top1, "test")
    assert record["scores"]["test"]["standard"]["images"] == 6
    assert [epoch["epoch"] for epoch in record["history"]] == [1, 2]
    expected = {"ranks": 1, "total_batch": 4, "weights": None, "precision": "float32"}
    assert record["environment"].items() >= expected.items()

    again = fgvc_fast.train(**yaml.safe_load(first.checkpoint.with_name("config.yaml").read_text()))
    assert [result.checkpoint.parent.name for result in (first, again)] == ["bcnn-1", "bcnn-2"]
    assert_close(weights(again), weights(first), rtol=0, atol=0)


def test_a_run_that_changes_between_eager_and_compiled_matches_an_eager_one(train, stop):
    settings = {"model": "cse", "optimizer": "sgd", "lr": 1e-3}
    eager = train(compile=False, **settings)
    stop(lambda: train(compile=False, out="run", **settings), after=1)
    stop(lambda: train(compile=True, out="run", **settings), after=1)
    mixed = train(compile=False, out="run", **settings)
    assert mixed.history[0]["losses"] == pytest.approx(eager.history[0]["losses"], rel=1e-4)
    assert_close(weights(mixed), weights(eager), rtol=1e-3, atol=1e-4)
    assert mixed.notes[-2:] == ["up to step 1 the run had compiled False", "up to step 2 the run had compiled True"]


def test_the_native_kernels_do_the_work(train):
    with fgvc_fast.use_backend("auto"), torch.profiler.profile() as profile:
        train(model="osme_mamc")
    ran = " ".join(event.key for event in profile.key_averages())
    assert "fgvc_fast::multi_excite" in ran
    assert "fgvc_fast::npair_loss" in ran


def test_a_frozen_phase_trains_only_the_head(train):
    untrained, frozen = weights(train(lr=0, head_lr=0)), weights(train(phases=[{"freeze_backbone": True}]))
    thawed = weights(train(phases=[{"freeze_backbone": True}, {"share": 1}]))
    assert not torch.equal(frozen["classifier.weight"], untrained["classifier.weight"])
    assert torch.equal(frozen["backbone.bn1.weight"], untrained["backbone.bn1.weight"])
    assert not torch.equal(thawed["backbone.bn1.weight"], untrained["backbone.bn1.weight"])


def test_frozen_stages_stay_frozen_after_each_validation(train):
    state = weights(train(frozen_stages=1, holdout=0.25, epochs=2))
    assert state["backbone.bn1.num_batches_tracked"] == 0
    assert state["backbone.layer2.0.bn1.num_batches_tracked"] == 2 * 2


def test_the_overlap_with_imagenet_is_recorded(train, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **arguments: create(name, **arguments))
    result = train(dataset="dogs", pretrained=True)
    assert "overlaps ImageNet" in result.notes[-1]
    assert result.environment["weights"] == "test_resnet.r160_in1k"
    assert train(dataset="dogs").notes == []


def test_image_scales_divide_the_run_into_equal_stretches(train, monkeypatch):
    sizes, forward = [], Objective.forward
    monkeypatch.setattr(Objective, "forward", lambda self, x, y: sizes.append(x.shape[2:]) or forward(self, x, y))
    train(epochs=2, image_scales=[0.5, 0.7, 1])
    assert sizes == [(32, 32)] * 2 + [(48, 48)] * 2 + [(64, 64)] * 2
    with pytest.raises(InputError, match="fails on 32-pixel images"):
        train(backbone="vit_tiny_patch16_224", image_scales=[0.5, 1])


def test_a_torch_dataset_trains_as_its_files_do_and_is_never_mistaken_for_other_data(train, birds):
    result = train(data={split: ImageFolder(birds / split) for split in ("train", "test")})
    assert_close(weights(result), weights(train()), rtol=0, atol=0)
    with pytest.raises(InputError, match="pass it again as data"):
        fgvc_fast.train(**yaml.safe_load(result.checkpoint.with_name("config.yaml").read_text()))


def test_running_out_of_memory_names_the_settings_to_change(train, monkeypatch):
    monkeypatch.setattr(Objective, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(MemoryError, match=r"raise accumulate.*batch_size or image_size"):
        train()


def test_a_run_never_overwrites_another_but_a_failed_one_can_be_retried(train, tmp_path):
    with pytest.raises(FloatingPointError, match=r"the cross_entropy loss is nan at step \d"):
        train(out=tmp_path / "run", optimizer="sgd", lr=1e30)
    checkpoint = train(out=tmp_path / "run").checkpoint
    saved = checkpoint.read_bytes()
    with pytest.raises(InputError, match="already holds a run"):
        train(out=tmp_path / "run", seed=1)
    assert checkpoint.read_bytes() == saved


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "model.safetensors", "checkpoint.safetensors"])
def test_a_users_own_file_is_never_overwritten(train, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=name):
        train(out=tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_folder_is_held_only_while_its_run_lives(train, tmp_path):
    with run_folder(TrainConfig(out=tmp_path / "run")):
        with pytest.raises(InputError, match="is in use"):
            train(out=tmp_path / "run")
        left_by_a_kill = shutil.copytree(tmp_path / "run", tmp_path / "killed")
    assert train(out=left_by_a_kill).checkpoint.exists()


def test_diverging_on_the_last_step_is_an_error(train):
    with pytest.raises(FloatingPointError, match="logits are not finite"):
        train(batch_size=9, optimizer="sgd", lr=1e30)


def test_a_broken_test_image_stops_the_run_before_training(train, birds, tmp_path):
    broken = shutil.copytree(birds, tmp_path / "broken")
    (broken / "test" / "species 0" / "9.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"9\.png"):
        train(data=broken, out=tmp_path / "run")
    assert list((tmp_path / "run").glob("[!.]*")) == []
