import contextlib
import dataclasses
import json
import subprocess
import sys

import pytest
import yaml

import fgvc_fast
from fgvc_fast import cli
from fgvc_fast.config import TrainConfig
from fgvc_fast.data import Preprocessing
from fgvc_fast.models import model_class
from fgvc_fast.validation import InputError, build_settings


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_help_does_not_import_torch():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fgvc_fast", "train", "--help"], capture_output=True, text=True
    )
    assert run.returncode == 0
    assert "--head_lr" in run.stdout
    assert not {line.split("|")[-1].strip() for line in run.stderr.splitlines()} & {"torch", "timm"}


def test_every_public_name_resolves():
    assert all(getattr(fgvc_fast, name) for name in fgvc_fast.__all__)


def test_info_shows_each_op_and_model(capsys):
    assert cli.main(["info"]) == 0
    shown = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert shown >= {*fgvc_fast.ops.describe_backends(), *fgvc_fast.list_models()}


def test_arguments_override_the_file_which_overrides_the_recipe(tmp_path, capsys):
    text = "model: cse\nbackbone: test_resnet\npretrained: false\nepochs: 9\nlr: 2e-3\noptions: {stages: 1}\n"
    (tmp_path / "run.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    arguments = ["--epochs", "1", "--options.pooling=avg", "--holdout", "0.9", "--compile=false"]
    assert cli.main(["train", "--config", "run.yaml", *arguments]) == 0
    score = capsys.readouterr().out.splitlines()[0]
    assert score.startswith("validation: top-1")
    config = json.loads((tmp_path / "runs" / "cse-1" / "result.json").read_text())["config"]
    assert (config["epochs"], config["lr"], config["image_size"]) == (1, 0.002, 64)
    assert config["options"].items() >= {"stages": 1, "pooling": "avg", "fusion": True}.items()

    assert cli.main(["eval", "runs/cse-1", "--out", "scores.json"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith(score)
    assert "Most confused pairs" in printed
    assert len(json.loads((tmp_path / "scores.json").read_text())["predictions"]) == 720


@pytest.mark.parametrize(
    "value",
    [
        "{class_path: planted.Class}",
        "[{class_path: planted.Class}]",
        "[planted.Class]",
        "{x: {class_path: planted.Class}}",
    ],
)
def test_no_setting_makes_a_file_import_a_module(tmp_path, monkeypatch, value):
    (tmp_path / "planted.py").write_text("class Class: ...")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("phases", "options"):
        (tmp_path / "run.yaml").write_text(f"{name}: {value}")
        assert cli.main(["train", "--config", "run.yaml"]) == 2
    # A saved model's header gives a model's options and its preprocessing.
    for schema in (TrainConfig, Preprocessing, *(model_class(name).options_type for name in fgvc_fast.list_models())):
        for field in dataclasses.fields(schema):
            with contextlib.suppress(InputError):
                build_settings(schema, {field.name: yaml.safe_load(value)}, "setting")
    assert "planted" not in sys.modules


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", 'expected "command" to be one of'),
        ("train --model cs", "try cse"),
        ("train --epochs 0", "epochs must be at least 1, got 0"),
        ("train --epochs many", "many"),
        ("train --lr .nan", "lr must be"),
        ("train --nonsense 1", "--nonsense"),
        ("trian", "unknown command 'trian'; try train"),
        ("train --epoch 3", "unknown option '--epoch'; try --epochs"),
        ("train --batch-size=3", "try --batch_size"),
        ("train --config typo.yaml", "unknown setting 'epoch'; try epochs"),
        ('train --phases [{"shar":1}]', "unknown phase setting 'shar'; try share"),
        ("train --backbone resnet5O --data nowhere", "try resnet50"),
        ("train --accumulate 3", "multiple of 3, got 16"),
        ("train --resume nowhere", "nowhere holds no unfinished run"),
        ("train --resume here --out there", "not both"),
        ("eval nowhere --splt test", "try --split"),
        ("eval nowhere", "cannot load model nowhere"),
        ("eval nowhere --out typo.yaml", "out must be a new file"),
        ("train --options.pretrained=true", "unknown plain option 'pretrained'"),
        ("train --data nowhere", "nowhere does not exist"),
        ("train --config nothing.yaml", "nothing.yaml"),
        ("train --device cuda:99", "cannot use device 'cuda:99'"),
        ("train --device meta", "cannot use device 'meta'"),
        ("train --batch_size 1", "raise batch_size"),
        ("train --config utf16.yaml", "--config file is not"),
        ("train --out utf16.yaml", "cannot write to the folder utf16.yaml"),
        ("train --model osme_mamc --batch_size 7", "multiple of 2"),
        ("train --model trs_deit --options.teacher=gone", "cannot load model gone"),
    ],
)
def test_bad_input_gets_one_line_and_a_failing_status(capsys, tmp_path, arguments, message):
    (tmp_path / "utf16.yaml").write_text("epochs: 1", encoding="utf-16")
    (tmp_path / "typo.yaml").write_text("epoch: 1")
    assert cli.main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line
