import json
import subprocess
import sys

import pytest

import fgvc_fast
from fgvc_fast import cli


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "keep_freed_memory", lambda: None)  # it would outlast the test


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
    assert "validation: top-1" in capsys.readouterr().out
    config = json.loads((tmp_path / "runs" / "cse-1" / "result.json").read_text())["config"]
    assert (config["epochs"], config["lr"], config["image_size"]) == (1, 0.002, 64)
    assert config["options"].items() >= {"stages": 1, "pooling": "avg", "fusion": True}.items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", 'expected "command" to be one of'),
        ("train --model cs", "try cse"),
        ("train --epochs 0", "epochs must be at least 1, got 0"),
        ("train --epochs many", "many"),
        ("train --lr .nan", "lr must be"),
        ("train --nonsense 1", "--nonsense"),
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
    assert cli.main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line
