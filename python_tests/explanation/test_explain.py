"""Evidence lands on the right pixels of the photograph, and in files that harm nothing."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import fgvc_fast
from fgvc_fast import cli
from fgvc_fast.data.builtin import draw_bird
from fgvc_fast.models import Evidence, save
from fgvc_fast.validation import InputError

GREY, RED = (120, 120, 120), (255, 0, 0)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def red_finder(tiny):
    """A model whose evidence is the red pixels of its input, as a map and as a box."""
    model = tiny("plain")

    def evidence(images, targets):
        pixels = model.preprocessing.normalizer().undo(images)
        redness = (pixels[:, 0] - pixels[:, 1]).clamp(min=0)
        rows, columns = (redness[0] > 127).nonzero().T
        box = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        return Evidence({"red": redness}, {"red": box[None, None]})

    model.evidence = evidence
    return model


def bounds(mask):
    rows, columns = mask.nonzero()
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("orientation", [1, 6, 7])
@pytest.mark.parametrize("keep_aspect", [False, True])
@pytest.mark.parametrize("size", [(523, 301), (300, 707), (45, 60), (2400, 120)], ids=str)
def test_planted_evidence_returns_to_where_it_was_planted(red_finder, size, keep_aspect, orientation):
    red_finder.preprocessing = replace(red_finder.preprocessing, resize_to=87, keep_aspect=keep_aspect)
    width, height = size
    across, down = (min(size), min(size)) if keep_aspect else size  # what becomes 87 pixels
    x, y = width // 2 - across // 4, height // 2 + down // 20
    planted = (x, y, x + across // 5, y + down // 4)
    upright = Image.new("RGB", size, GREY)
    upright.paste(RED, planted)
    turn = {6: Image.Transpose.ROTATE_90, 7: Image.Transpose.TRANSVERSE}
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    (upright.transpose(turn[orientation]) if orientation in turn else upright).save("a.png", exif=exif)

    (explanation,) = fgvc_fast.explain(red_finder, "a.png")
    pictures = {name: np.asarray(picture).astype(int) for name, picture in explanation.draw().items()}
    assert {picture.shape for picture in pictures.values()} == {(height, width, 3)}
    input_pixel = np.array([across, down] * 2) / 87
    assert (abs(np.subtract(explanation.boxes["red"][0], planted)) <= 0.55 * input_pixel).all()

    # Without the photograph's own red, only what was drawn is left.
    drawn = replace(explanation, photograph=Image.new("RGB", size, GREY)).draw()
    heat = np.asarray(drawn["red"]).astype(int)
    assert (abs(np.subtract(bounds(heat[..., 0] > heat[..., 2] + 20), planted)) <= 0.3 * input_pixel + 1).all()
    outline = (np.asarray(drawn["boxes"]) == (255, 214, 0)).all(2)
    outline[: y - 4] = False  # the key
    assert np.abs(np.subtract(bounds(outline), explanation.boxes["red"][0])).max() <= 0.5


@pytest.mark.parametrize("keep_aspect", [False, True])
@pytest.mark.parametrize("resize_to", [64, 85, 86, 87])
def test_seen_is_exactly_what_the_model_was_given(tiny, resize_to, keep_aspect):
    model = tiny("nts_net")
    model.preprocessing = replace(model.preprocessing, resize_to=resize_to, keep_aspect=keep_aspect)
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (211, 333, 3), np.uint8))
    (explanation,) = fgvc_fast.explain(model, noise)
    given = model.preprocessing.normalizer().undo(model.preprocessing(noise)[None])[0].permute(1, 2, 0)
    seen = noise.resize((64, 64), Image.Resampling.BILINEAR, explanation.seen)
    assert np.abs(np.asarray(seen) - given.numpy()).max() < 2

    picture = np.asarray(replace(explanation, boxes={"none": []}).draw()["boxes"])
    untouched = (picture == np.asarray(noise)).all(2)
    x0, y0, x1, y1 = window = bounds(picture.max(2) != picture.min(2))  # all else is grey
    assert np.abs(np.subtract(window, explanation.seen)).max() <= 0.5
    assert untouched[y0:y1, x0:x1].all()


def test_boxes_are_clipped_to_what_was_seen_and_padding_is_dropped(tiny):
    model = tiny("plain")
    boxes = torch.tensor([[[-9, -9, 99, 99], [0, 0, 0, 0], [70, 0, 80, 9]]])
    model.evidence = lambda images, targets: Evidence({"flat": torch.ones(1, 64, 64)}, {"parts": boxes})
    (explanation,) = fgvc_fast.explain(model, draw_bird(0, 0))
    assert explanation.boxes == {"parts": [explanation.seen]}
    assert not explanation.maps["flat"].any()


@pytest.mark.parametrize("size", [(1, 1), (1, 90), (3, 2)], ids=str)
def test_the_smallest_pictures_are_drawn(tiny, size):
    (explanation,) = fgvc_fast.explain(tiny("transfg"), Image.new("RGB", size, RED))
    assert {name: picture.size for name, picture in explanation.draw().items()} == {"rollout": size, "boxes": size}


def test_the_class_is_the_predicted_or_the_named_one_and_the_model_is_left_alone(tiny):
    model, bird = tiny("se").train(), draw_bird(0, 0)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    (prediction,), (explanation,) = fgvc_fast.predict(model, bird), fgvc_fast.explain(model, bird)
    assert (explanation.label, explanation.probability) == (prediction.label, pytest.approx(prediction.probability))
    label, probability = prediction.top_k[-1]
    (other,) = fgvc_fast.explain(model, bird, label=label)
    assert (other.label, other.probability) == (label, pytest.approx(probability))
    assert not torch.equal(other.maps["Grad-CAM"], explanation.maps["Grad-CAM"])
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    with pytest.raises(InputError, match="unknown class 'gull'"):
        fgvc_fast.explain(model, bird, label="gull")


def test_a_model_loaded_in_inference_mode_is_explained(tiny):
    save(tiny("cross_x"), "model.safetensors")
    (expected,) = fgvc_fast.explain(fgvc_fast.load("model.safetensors"), draw_bird(0, 0))
    with torch.inference_mode():
        (actual,) = fgvc_fast.explain(fgvc_fast.load("model.safetensors"), draw_bird(0, 0))
    torch.testing.assert_close(actual.maps, expected.maps)


def write_photos(*names):
    for number, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        draw_bird(0, number).resize((70 + number, 70)).save(name)


def test_the_command_gives_every_input_its_own_safe_names(tiny, capsys):
    model = tiny("plain")
    model.classes = [f"F/A-18\x1b[2J{number}" for number in range(5)]
    save(model, "model.safetensors")
    names = ["a.jpg", "a.png", "b/a.jpg", "a-2.jpg", "麻雀 1.jpg", "-rf $(x)\n.jpg", "\\..\\.jpg", "é" * 125 + ".jpg"]
    write_photos(*(f"photos/{name}" for name in names))
    assert cli.main(["explain", "model.safetensors", *(f"photos/{name}" for name in names)]) == 0
    stems = ["a", "a-2", "a-3", "a-2-2", "麻雀_1", "rf_x", "image", "é" * 50]
    widths = {path.name: Image.open(path).width for path in Path("explanations").iterdir()}
    assert widths == {f"{stem}-Grad-CAM.jpg": 70 + number for number, stem in enumerate(stems)}
    assert "\x1b" not in capsys.readouterr().out


def test_the_command_replaces_no_file_and_does_not_explain_its_own_pictures(tiny):
    save(tiny("plain"), "model.safetensors")
    write_photos("photos/a.png", "photos/a-Grad-CAM.png")
    before = {path: path.read_bytes() for path in Path("photos").iterdir()}
    assert cli.main(["explain", "model.safetensors", "photos/a.png", "--out", "photos", "--format", "png"]) == 0
    assert {path: path.read_bytes() for path in before} == before
    assert Path("photos/a-2-Grad-CAM.png").is_file()
    for count in (3, 6):
        assert cli.main(["explain", "model.safetensors", "."]) == 0
        assert len(list(Path("explanations").iterdir())) == count


def test_the_command_names_unreadable_files_and_explains_the_rest(tiny, caplog):
    save(tiny("cse"), "model.safetensors")
    write_photos("a.jpg", "cut.jpg")
    Path("cut.jpg").write_bytes(Path("cut.jpg").read_bytes()[:900])
    assert cli.main(["explain", "model.safetensors", "cut.jpg", "missing.jpg", "a.jpg"]) == 1
    assert "cut.jpg" in caplog.text
    assert "missing.jpg" in caplog.text
    assert sorted(path.name for path in Path("explanations").iterdir()) == ["a-main.jpg", "a-secondary.jpg"]
    assert cli.main(["explain", "model.safetensors", "a.jpg", "--out", "a.jpg"]) == 2
