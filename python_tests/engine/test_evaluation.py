import shutil

import pytest
import torch
from torch.testing import assert_close
from torchvision.datasets import ImageFolder

import fgvc_fast
from fgvc_fast.data import builtin, read_image
from fgvc_fast.engine import evaluate
from fgvc_fast.engine.run import Run
from fgvc_fast.engine.scoring import STANDARD, Score, Verdicts
from fgvc_fast.models import Model
from fgvc_fast.validation import InputError


def test_verdicts_follow_a_stable_sort():
    logits, labels = torch.randint(4, (200, 12)).bfloat16(), torch.randint(12, (200,))
    order = logits.argsort(dim=1, descending=True, stable=True)
    verdicts = Verdicts.of(logits, labels)
    assert verdicts.predicted.equal(order[:, 0])
    hits = (order == labels[:, None]).sum(0).tolist()
    assert verdicts.score() == Score(hits[0] / 2, sum(hits[:5]) / 2, 200)


def test_statistics_by_class_and_pair(birds, monkeypatch):
    model = fgvc_fast.create_model("plain", 4, backbone="test_resnet", pretrained=False, image_size=64)
    model.classes = ["species 2", "unused", "species 0", "species 1"]
    logits = 2 * torch.eye(4)[[2, 2, 3, 0, 2, 2]]  # for two images each of species 0, 1 and 2
    monkeypatch.setattr(Model, "forward", lambda self, images: logits.to(images.device))
    result = evaluate(model, birds)
    assert (result.split, result.top1, result.top5, result.mean_per_class) == ("test", 50, 100, 50)
    assert result.per_class == [("species 2", 0, 2), ("species 1", 50, 2), ("species 0", 100, 2)]
    assert result.confusions == [("species 2", "species 0", 2), ("species 1", "species 2", 1)]
    assert result.images[3][1:] == ("species 1", "species 2", pytest.approx(logits.softmax(1).max().item()))
    assert model.training


def test_classes_are_matched_by_name(train, birds, tmp_path):
    run = train()
    some = shutil.copytree(birds / "test", tmp_path / "some", ignore=shutil.ignore_patterns("species 0"))
    result, model = evaluate(run.checkpoint, some, device="cpu"), fgvc_fast.load(run.checkpoint)
    assert (result.split, result.score.images) == ("all", 4)
    for (file, _), label, predicted, probability in result.images:
        best = model(model.preprocessing(read_image(file))[None])[0].softmax(0).max(0)
        assert (label, predicted) == (file.parent.name, model.classes[best.indices])
        assert probability == pytest.approx(best.values.item(), abs=1e-5)

    (some / "species 2").rename(some / "specie 2")
    with pytest.raises(InputError, match="'specie 2'; try species 2"):
        evaluate(run.checkpoint, some)


def test_a_runs_own_data_are_scored_without_the_images_that_it_learnt(train, birds, tmp_path):
    run = train(data=birds / "train", select="best")
    moved = shutil.copytree(birds / "train", tmp_path / "moved")
    for data in (None, birds / "test" / ".." / "train", moved, ImageFolder(moved)):
        result = evaluate(run.checkpoint.parent, data, device="cpu")
        assert (result.split, result.score) == ("validation", run.scores["validation"][STANDARD])


def test_a_test_split_that_a_holdout_hid_is_scored_only_on_request(train):
    model = train(holdout=0.3).checkpoint
    results = [evaluate(model, split=split) for split in (None, "val", "test")]
    assert [(each.split, each.score.images) for each in results] == [("validation", 3), ("validation", 3), ("test", 6)]


def test_images_added_since_the_run_never_bring_learnt_ones_into_the_score(train, birds, tmp_path):
    data = shutil.copytree(birds, tmp_path / "data")
    with_test, without = train(data=data).checkpoint, train(data=data / "train").checkpoint
    builtin.draw_bird(0, 99).save(data / "train" / "species 0" / "00.png")
    shutil.copy(data / "train" / "species 0" / "0.png", data / "test" / "species 0")
    assert evaluate(with_test).score.images == 6
    with pytest.raises(InputError, match="have changed since the run"):
        evaluate(without)


@pytest.mark.parametrize(
    ("splits", "select", "watched"),
    [
        (["test"], "last", None),
        (["test"], "best", "validation"),
        (["val"], "best", "selection"),
        (["test", "val"], "best", "validation"),
    ],
)
def test_the_labels_of_the_reported_split_choose_nothing(train, tmp_path, splits, select, watched):
    results = []
    for shift in range(2):
        for number, split in enumerate(["train", *splits]):
            for seed in range(9 * number, 9 * number + 9):
                folder = tmp_path / f"data {shift}" / split / str((seed + shift * (split == splits[0])) % 3)
                folder.mkdir(parents=True, exist_ok=True)
                builtin.draw_bird(seed % 3, seed).save(folder / f"{seed}.png")
        results.append(train(data=tmp_path / f"data {shift}", epochs=3, select=select))
    assert results[0].checkpoint.read_bytes() == results[1].checkpoint.read_bytes()
    assert results[0].history[0].get("validation", {}).get("split") == watched != results[0].split
    assert results[0].scores[results[0].split][STANDARD].images == 9


def test_the_best_epoch_is_saved_and_scored(train, monkeypatch):
    accuracies, states = iter([30.0, 70.0, 70.0, 50.0]), []

    def score(run, split, every_procedure=True):
        states.append({name: value.clone() for name, value in run.model.state_dict().items()})
        return {STANDARD: Score(next(accuracies, 0.0), 100.0, 3)}

    monkeypatch.setattr(Run, "_score", score)
    result = train(select="best", epochs=7, validate_every=2)
    assert [record["epoch"] for record in result.history if "validation" in record] == [2, 4, 6, 7]
    assert result.epoch == 6
    for state in (fgvc_fast.load(result.checkpoint).state_dict(), states[-1]):
        assert_close(state, states[2], rtol=0, atol=0)


def test_validating_changes_no_weight(train):
    settings = {"model": "cal", "holdout": 0.3, "epochs": 2}
    assert train(validate_every=1, **settings).checkpoint.read_bytes() == train(**settings).checkpoint.read_bytes()
