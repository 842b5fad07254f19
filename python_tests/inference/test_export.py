import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fgvc_fast
from fgvc_fast import cli
from fgvc_fast.data import read_image
from fgvc_fast.inference import ExportError, exporting
from fgvc_fast.inference.agreement import check_agreement
from fgvc_fast.validation import InputError

EXAMPLES = Path(__file__).parents[2] / "examples"
# Both formats start from the same trace. These have shared weights, selection and changes of memory format in it.
ALSO_AS_PT2 = ("nts_net", "transfg", "cal")

WITHOUT_THE_LIBRARY = """
import json, sys
sys.modules["fgvc_fast"] = sys.modules["timm"] = None  # importing them now fails
import numpy as np
from run_exported import classify, open_model, preprocess

photos, *files = sys.argv[1:]
photos, results = json.loads(photos), {}
for file in files:
    model, header = open_model(file)
    images = np.stack([preprocess(photo, **header["preprocessing"]) for photo in photos])
    results[file] = [header["classes"], model(images[:1]).tolist(), model(images).tolist()]
print(json.dumps([results, classify(files[0], photos)]))
"""


def test_every_model_runs_without_the_library(tiny, photos, tmp_path):
    models = {}
    for number, name in enumerate(fgvc_fast.list_models()):
        model = tiny(name).to(memory_format=torch.channels_last)
        model.classes = [f"{name} 鸟/{label}" for label in range(5)]
        model.preprocessing = replace(model.preprocessing, keep_aspect=bool(number % 2))
        for file in [tmp_path / f"{name}.onnx"] + [tmp_path / f"{name}.pt2"] * (name in ALSO_AS_PT2):
            assert fgvc_fast.export(model, file) < 1e-5
            assert model.training
            assert str(Path(fgvc_fast.__file__).parent).encode() not in file.read_bytes()
            models[str(file)] = model

    command = [sys.executable, "-Bc", WITHOUT_THE_LIBRARY, json.dumps(list(map(str, photos))), *models]
    results, answers = json.loads(subprocess.run(command, cwd=EXAMPLES, stdout=subprocess.PIPE, check=True).stdout)
    for file, model in models.items():
        classes, one, five = results[file]
        expected = model.eval()(torch.stack([model.preprocessing(read_image(path)) for path in photos])).detach()
        assert classes == model.classes
        torch.testing.assert_close(torch.tensor(one + five), torch.cat([expected[:1], expected]), msg=file)
    predictions = fgvc_fast.predict(next(iter(models.values())), photos)
    assert answers == [[each.label, pytest.approx(each.probability, abs=1e-5)] for each in predictions]


def test_the_command_replaces_a_file_only_with_a_checked_one(model, capsys, monkeypatch, tmp_path):
    assert cli.main(["export", "model.safetensors", "m.pt2"]) == 0
    assert "saved m.pt2" in capsys.readouterr().out
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    reference = sys.modules["fgvc_fast.ops.multi_excite.reference"]
    correct = reference.multi_excite
    monkeypatch.setattr(reference, "multi_excite", lambda *args, **kwargs: 1.05 * correct(*args, **kwargs))
    for name in ("m.pt2", "new.pt2"):
        assert cli.main(["export", "model.safetensors", name]) == 1
        assert capsys.readouterr().err.startswith("error: the exported model's logits differ")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_model_that_cannot_be_traced_leaves_nothing(model, tmp_path):
    model.classifier.register_forward_hook(lambda _, __, logits: logits.view(len(logits), -1))  # pins the batch size
    with pytest.raises(ExportError, match=r"cannot export se: .*batch"):
        fgvc_fast.export(model, "m.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_what_onnx_cannot_do_is_refused_at_once(model, monkeypatch):
    monkeypatch.setattr(exporting, "ONNX_MAX_WEIGHTS", 1000)
    with pytest.raises(InputError, match=r"export to \.pt2"):
        fgvc_fast.export(model, "m.onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match="pip install onnxscript"):
        fgvc_fast.export(model, "m.onnx")


@pytest.mark.parametrize(
    "fault",
    [
        lambda model, images: model(images) + 1e-3,
        lambda model, images: model(images.flip(3)),
        lambda model, images: model(images).roll(1, 0),
        lambda model, images: model(images[:1]),
        lambda model, images: model(images) * (torch.nan if len(images) == 1 else 1),
    ],
    ids=["offset", "mirrored", "rows mixed up", "fixed batch", "NaN for one image"],
)
def test_the_check_catches_small_faults(model, fault):
    with pytest.raises(ExportError):
        check_agreement(model, lambda images: fault(model, images))


def test_a_mismatch_is_drawn_again_only_at_a_tie(model):
    firsts = []

    def choosing(images, margin):
        """Jumps at a threshold that lies `margin` from the first image's first pixel."""
        firsts.append(images[0, 0, 0, 0].item())
        return images.mean((2, 3)) + (images[:, :1, 0, 0] > firsts[0] + margin)

    model.forward = lambda images: choosing(images, 1e-6)
    assert check_agreement(model, lambda images: choosing(images, -1e-6)) == 0
    model.forward = lambda images: choosing(images, 0.02)
    with pytest.raises(ExportError, match="differ"):
        check_agreement(model, lambda images: choosing(images, -0.02))
