import csv
import io
import json
import os
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import torch

import fgvc_fast
from fgvc_fast import cli
from fgvc_fast.text import printable, spreadsheet_cell

ODD_NAMES = ["1e3", "null", "[a].png", "{a: 1}", "@SUM(1).png", "\x1b]0;title\x07.png"]


def run(capsys, *arguments):
    status = cli.main(list(map(str, arguments)))
    return status, capsys.readouterr().out


def test_json_holds_the_exact_names_and_numbers(model, photos, capsys):
    for name in ODD_NAMES:
        shutil.copy(photos[0], name)
    status, text = run(capsys, "predict", "model.safetensors", "photos", *ODD_NAMES, "--format", "json")
    records, expected = json.loads(text), fgvc_fast.predict(model, ["photos", *ODD_NAMES])
    assert status == 0
    assert [record["path"] for record in records] == [str(each.path) for each in expected]
    for record, each in zip(records, expected, strict=True):
        assert {c["label"]: c["probability"] for c in record["top_k"]} == pytest.approx(dict(each.top_k), abs=1e-6)
        assert record["top_k"][0] == {"label": record["label"], "probability": record["probability"]}


def test_csv_has_a_row_for_each_image_and_no_formula(model, photos, capsys, caplog):
    status, text = run(capsys, "predict", "model.safetensors", photos[0], "=gone.jpg", "--format=csv", "--top_k=9")
    good, bad = csv.DictReader(io.StringIO(text), strict=True)
    (expected,) = fgvc_fast.predict(model, photos[0])
    assert status == 1
    assert "=gone.jpg" in caplog.text
    labels = {good["label"], *(good[f"label_{rank}"] for rank in range(2, 6))}
    assert labels == {"F/A-18", "'=1+1", 'say "hi", twice', "麻雀", r"\x1b[2Jwiped\nline"}
    assert float(good["probability_5"]) == pytest.approx(expected.top_k[4].probability, abs=1e-5)
    assert (good["error"], bad["path"], bad["label"]) == ("", "'=gone.jpg", "")
    assert "cannot read" in bad["error"]


def test_the_table_lines_up_and_sends_no_escape_to_the_terminal(model, photos, capsys, caplog):
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor([1e-9, 1e-9, 1e-9, 3, 1]).log()
    fgvc_fast.models.save(model, "model.safetensors")
    shutil.copy(photos[0], "\x07.png")
    status, text = run(capsys, "predict", "model.safetensors", "\x1b[2J.png", "\x07.png", "--top_k", 2)
    assert status == 1
    assert r"\x1b[2J.png" in caplog.messages[0]
    assert text.splitlines() == [
        r"probability  class               image",
        r"      75.0%  麻雀                \x07.png",
        r"      25.0%  \x1b[2Jwiped\nline",
    ]


def test_a_narrow_locale_gets_escapes_and_a_closed_pipe_no_complaint(model, photos, capsys):
    reading, writing = os.pipe()
    with open(writing, "w", encoding="ascii") as pipe, redirect_stdout(pipe):
        assert cli.main(["predict", ".", str(photos[0])]) == 0
        assert rb"\u9ebb\u96c0" in os.read(reading, 4096)
        os.close(reading)
        assert cli.main(["predict", ".", "photos"]) == 141
    assert not capsys.readouterr().err


@pytest.mark.parametrize("text", ["Black-footed Albatross", "Screenshot 9.41\u202fAM", "麻\u3000雀", r"C:\birds"])
def test_ordinary_names_are_left_alone(text):
    assert printable(text) == spreadsheet_cell(text) == text


def test_dangerous_names_are_disarmed():
    assert printable("a\u202eb\udcff\x9b") == r"a\u202eb\udcff\x9b"
    assert [spreadsheet_cell(text) for text in ("+1", "-1", " @a", "\t=a")] == ["'+1", "'-1", "' @a", r"\t=a"]


def test_embed_saves_the_rows_that_it_could_compute(model, photos, capsys):
    assert run(capsys, "embed", "model.safetensors", "gone.jpg", photos[0].parent, "--out", "birds.npz")[0] == 1
    with np.load("birds.npz") as saved:
        assert saved["paths"].tolist() == list(map(str, photos))
        torch.testing.assert_close(torch.from_numpy(saved["features"]), fgvc_fast.embed(model, photos).features)

    before = Path("birds.npz").read_bytes()
    assert run(capsys, "embed", "model.safetensors", "gone.jpg", "--out", "birds.npz")[0] == 2
    assert Path("birds.npz").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict model.safetensors", "images"),
        ("predict gone photos", "cannot load model gone"),
        ("predict photos/a.png photos", "cannot load model photos/a.png"),
        ("predict model.safetensors photos empty", "found no images in empty"),
        ("predict model.safetensors photos --top_k 0", "top_k must be at least 1, got 0"),
        ("predict model.safetensors photos --batch_size 0", "batch_size must be at least 1, got 0"),
        ("predict model.safetensors photos --format xml", "xml"),
        ("predict model.safetensors photos --device cuda:99", "cannot use device 'cuda:99'"),
        ("embed model.safetensors photos", "out"),
        ("embed model.safetensors photos --out model.safetensors", "must end in .npz"),
        ("export model.safetensors model.safetensors", "must end in .onnx or .pt2"),
    ],
)
def test_bad_input_gets_one_line_and_no_output(model, photos, capsys, arguments, message):
    Path("empty").mkdir()
    assert cli.main(arguments.split()) == 2
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert message in line
    assert not printed.out
