import json
import zlib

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


def test_a_model_opens_although_timm_has_dropped_the_tag_of_its_weights(tiny, tmp_path):
    weights = tiny("plain", num_classes=2).state_dict()
    model = fgvc_fast.load(write(tmp_path / "model", FORMAT_1 | {"backbone": "test_resnet.gone"}, weights))
    assert_close(model.state_dict(), weights)
    assert model.spec.backbone.name == "test_resnet.gone"


# The first two of `logits_from_names`. If one changes, saved models no longer work as they did.
PINNED_LOGITS = {
    "baran": [1.50206316, 1.10784904],
    "bcnn": [1.20713936, 1.21811316],
    "bpr_rpn": [1.08322126, 1.21101151],
    "cal": [-5.53675291, -0.794960072],
    "cross_x": [1.27418335, 2.94934813],
    "cse": [0.93229981, 1.38814533],
    "mc_loss": [1.8364381, 1.58082803],
    "nts_net": [0.931782184, 1.24382371],
    "osme_mamc": [7.21845828, 2.34315289],
    "plain": [1.30998272, 1.13048764],
    "se": [0.461228634, 1.07216471],
    "transfg": [1.80996621, 1.9369932],
    "trs_deit": [1.49557063, 0.804260093],
}


def logits_from_names(model):
    """Logits for weights that follow from their names and shapes alone."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            wave = (torch.arange(tensor.numel()).double() ** 1.5 + zlib.crc32(name.encode())).sin().view(tensor.shape)
            tensor.copy_(1 + wave / 4 if tensor.ndim == 1 else wave / tensor[0].numel() ** 0.5)
    images = (torch.arange(3 * 64 * 64).double() ** 1.5).sin().view(1, 3, 64, 64)
    return model.eval()(images)[0, :2].tolist()


@pytest.mark.parametrize("name", fgvc_fast.list_models())
def test_stored_weights_keep_their_names_and_meaning(tiny, name):
    assert logits_from_names(tiny(name).double()) == pytest.approx(PINNED_LOGITS[name], rel=1e-6)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (None, "not a saved fgvc_fast model"),
        (FORMAT_1 | {"format_version": 2}, "format 2 is newer"),
        (FORMAT_1 | {"backbone": "local-dir:/somewhere"}, "unknown backbone"),
        (FORMAT_1, "it lacks .backbone"),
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
