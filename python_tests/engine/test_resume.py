import json
import resource
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fgvc_fast
from fgvc_fast import cli
from fgvc_fast.engine import run as run_module
from fgvc_fast.engine.checkpoint import Checkpoint
from fgvc_fast.validation import InputError

RUN = Path("run")
CHECKPOINT = RUN / "checkpoint.safetensors"


class Crash(Exception):
    """Ends a run without letting it save."""


def crash(*_):
    raise Crash


def outcome(result):
    """The saved model's bytes, and every logged figure but the speeds."""
    lines = result.checkpoint.with_name("metrics.jsonl").read_text().splitlines()
    return result.checkpoint.read_bytes(), [json.loads(line) | {"images_per_second": None} for line in lines]


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "bcnn", "phases": [{"share": 1, "freeze_backbone": True}, {"share": 2}]},
        {"model": "osme_mamc", "optimizer": "sgd", "lr": 0.01},
        {"model": "cal", "accumulate": 2, "augment": ["crop", "flip", "colour"]},
        {"model": "nts_net", "options": {"dropout": 0.5}, "average": 0.5, "frozen_stages": 1},
        {"select": "best", "precision": "float16", "image_scales": [0.5, 1], "batch_size": 2},
    ],
    ids=["two phases", "pair sampler", "running centres", "shared, averaged weights", "best epoch and loss scale"],
)
def test_a_run_that_is_stopped_at_every_step_ends_as_one_that_never_was(train, stop, settings):
    settings = settings | {"epochs": 2, "log_every": 2}
    whole = train(**settings)
    stop(lambda: train(out=RUN, **settings), after=1)
    for _ in range(5):
        stop(lambda: fgvc_fast.train(resume=RUN), after=1)
    assert outcome(fgvc_fast.train(resume=RUN)) == outcome(whole)
    assert not CHECKPOINT.exists()


def test_a_killed_run_is_started_again_as_it_was_and_logs_each_step_once(train, stop, during_step):
    settings = {"epochs": 3, "log_every": 1, "tensorboard": True}
    stop(lambda: train(out=RUN, **settings), after=2)
    during_step(4, crash)
    with pytest.raises(Crash):
        train(out=RUN, **settings)
    with (RUN / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"format_version": 1, "ev')
    (RUN / ".partial-0.safetensors").write_text("half a checkpoint")

    model, metrics = outcome(train(out=RUN, **settings))
    assert (model, metrics) == outcome(train(**settings))
    assert not list(RUN.glob(".partial*"))
    losses = {line["step"]: line["loss"] for line in metrics if line["event"] == "step"}
    board = EventAccumulator(str(RUN / "tensorboard")).Reload().Scalars("step/loss")
    assert [event.step for event in board] == list(losses) == list(range(1, 10))
    assert [event.value for event in board] == pytest.approx(list(losses.values()))


def test_a_kill_between_the_last_files_costs_no_step(train, during_step, monkeypatch):
    whole = train()
    with monkeypatch.context() as patch, pytest.raises(Crash):  # noqa: PT012
        patch.setattr(run_module.Result, "write", crash)
        train(out=RUN)
    during_step(1, crash)
    assert outcome(train(out=RUN)) == outcome(whole)


def test_ctrl_c_saves_and_a_second_one_does_not_wait(train, during_step, caplog):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    during_step(1, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(out=RUN)
    assert "fgvc-fast train --resume run" in caplog.text

    during_step(1, lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert cli.main(["train", "--resume", "run"]) == 130
    assert Checkpoint.read(RUN).tally.steps == 1
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler


def test_an_unfinished_run_is_never_taken_over_by_another(train, stop, birds, tmp_path):
    stop(lambda: train(), after=1)
    first = Path("runs/plain-1")
    saved = (first / CHECKPOINT.name).read_bytes()
    assert train().checkpoint.parent.name == "plain-2"
    with pytest.raises(InputError, match="holds an unfinished run with seed 0, not 1"):
        train(out=first, seed=1)
    with pytest.raises(InputError, match="epochs 1, not 2"):
        fgvc_fast.train(resume=first, epochs=2)
    moved = shutil.copytree(birds, tmp_path / "moved")
    changed = shutil.copytree(birds, tmp_path / "changed")
    (changed / "train" / "species 0" / "0.png").rename(changed / "train" / "species 1" / "0.png")
    with pytest.raises(InputError, match="other images or labels"):
        train(out=first, data=changed)
    assert (first / CHECKPOINT.name).read_bytes() == saved
    assert fgvc_fast.train(resume=first, data=moved).checkpoint.parent == first


def test_a_full_disk_leaves_the_last_checkpoint(train, stop, during_step):
    stop(lambda: train(out=RUN), after=1)
    saved, limits = CHECKPOINT.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    during_step(1, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (len(saved) // 2, limits[1])))
    try:
        with pytest.raises(OSError, match=CHECKPOINT.name):
            train(out=RUN, checkpoint_every=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert CHECKPOINT.read_bytes() == saved
    assert not list(RUN.glob(".partial*"))
    assert outcome(train(out=RUN)) == outcome(train())


def spoil_the_loss(train_step):
    train_step.parameters["classifier.bias"].data.fill_(torch.nan)


def spoil_a_gradient(train_step):
    train_step.parameters["classifier.bias"].register_hook(lambda gradient: gradient * torch.nan)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (spoil_the_loss, "the cross_entropy loss is nan at step 2"),
        (spoil_a_gradient, "classifier.bias is not finite after step 2"),
    ],
)
def test_a_diverged_step_never_replaces_a_good_checkpoint(train, during_step, spoil, message):
    during_step(2, spoil)
    with pytest.raises(FloatingPointError, match=message):
        train(out=RUN, checkpoint_every=0)
    assert Checkpoint.read(RUN).tally.steps == 1
    assert outcome(train(out=RUN)) == outcome(train())


def test_an_unusable_checkpoint_is_refused_by_name_and_kept(train, stop):
    stop(lambda: train(out=RUN), after=1)
    whole, partial = CHECKPOINT.read_bytes(), Checkpoint.read(RUN)
    del partial.objective["model.classifier.bias"]
    newer = {"fgvc_fast_checkpoint": json.dumps({"format_version": 2})}
    for damage, reason in [
        (lambda: CHECKPOINT.write_bytes(whole[:-1]), "incomplete"),
        (lambda: torch.save({"x": torch.zeros(1)}, CHECKPOINT), "header"),
        (lambda: safetensors.torch.save_file({"x": torch.zeros(1)}, CHECKPOINT, newer), "format 2 is newer"),
        (lambda: partial.write(RUN), "lacks 'model.classifier.bias'"),
    ]:
        damage()
        with pytest.raises(InputError, match=f"cannot resume from {CHECKPOINT}: .*{reason}"):
            train(out=RUN)
        assert CHECKPOINT.exists()
