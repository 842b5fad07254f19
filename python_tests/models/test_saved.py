import json

import pytest
import safetensors.torch
import timm
import torch
from torch.testing import assert_close

import fgvc_fast
from fgvc_fast.validation import InputError

# Written out, not produced by `save`: files of this form must open for ever.
FORMAT_1 = {
    "format_version": 1,
    "library_version": "0.1.0",
    "model": "plain",
    "backbone": "test_resnet.r160_in1k",
    "image_size": 64,
    "options": {"label_smoothing": 0.0},
    "classes": ["a", "b"],
    "preprocessing": {"image_size": 64, "resize_to": 72, "keep_aspect": True, "mean": [0.5] * 3, "std": [0.25] * 3},
}


def write(path, header, weights):
    safetensors.torch.save_file(weights, path, header and {"fgvc_fast": json.dumps(header)})
    return path


def test_format_1_opens(tmp_path):
    parts = torch.nn.ModuleDict(
        {"backbone": timm.create_model("test_resnet", num_classes=0), "classifier": torch.nn.Linear(96, 2)}
    ).eval()
    model = fgvc_fast.load(write(tmp_path / "model", FORMAT_1, parts.state_dict()))
    images = torch.randn(2, 3, 64, 64)
    assert_close(model(images), parts.classifier(parts.backbone(images)))
    assert (model.classes, model.preprocessing.resize_to, model.preprocessing.std) == (["a", "b"], 72, (0.25,) * 3)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (None, "not a saved fgvc_fast model"),
        (FORMAT_1 | {"format_version": 2}, "format 2 is newer"),
        (FORMAT_1 | {"backbone": "local-dir:/somewhere"}, "unknown backbone"),
        (FORMAT_1, "Missing key"),
    ],
)
def test_other_safetensors_files_are_refused(tmp_path, header, message):
    with pytest.raises(InputError, match=message):
        fgvc_fast.load(write(tmp_path / "model", header, {"x": torch.zeros(1)}))


def test_a_pickle_or_a_missing_file_is_refused_by_name(tmp_path):
    torch.save({"x": torch.zeros(1)}, tmp_path / "model.pt")
    for name in ("model.pt", "missing"):
        with pytest.raises(InputError, match=f"cannot load model .*{name}"):
            fgvc_fast.load(tmp_path / name)
