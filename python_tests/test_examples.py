"""The scripts in examples/. `run_exported.py` runs in the tests of export."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import fgvc_fast
from fgvc_fast.data.builtin import draw_bird
from fgvc_fast.models import registry

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example as a program in a scratch folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_MODELS", dict(registry._MODELS))

    def run(name, arguments=""):
        monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_own_loop_learns(run):
    first, *_, last = map(float, re.findall(r"loss (\S+)", run("own_loop.py")))
    assert last < 0.8 * first


def test_own_folder_trains_predicts_and_retrieves(run, tmp_path):
    for seed in range(12):
        (folder := tmp_path / "birds" / ("wren", "robin")[seed % 2]).mkdir(parents=True, exist_ok=True)
        draw_bird(7 * (seed % 2), seed).save(folder / f"{seed}.png")
    draw_bird(7, 3).save("new.png")
    printed = run("own_folder.py", "birds new.png --backbone test_resnet --from_scratch --image_size 64 --epochs 1")
    assert re.search(r"new.png: (wren|robin) \(\d+%\), most like birds/robin/3.png", printed)


def test_a_new_method_trains_saves_predicts_and_exports(run):
    printed = run("new_method.py")
    assert float(re.search(r"top-1: (\S+)%", printed)[1]) > 40  # chance is 12.5
    assert "predicted '" in printed
    model = fgvc_fast.load("runs/gem-1/model.safetensors")
    assert model.options.power == 4
    assert fgvc_fast.export(model, "gem.pt2") < 1e-5
