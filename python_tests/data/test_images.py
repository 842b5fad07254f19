import typing

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch.testing import assert_close

from fgvc_fast.config import Augmentation
from fgvc_fast.data import ImageSet, Preprocessing, Sample, images, read_image
from fgvc_fast.validation import InputError

PREPROCESSING = Preprocessing(32, 40, False, (0.5, 0.5, 0.5), (0.25, 0.25, 0.25))


def noise(width=48, height=40):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


@pytest.mark.parametrize(
    ("mode", "colour", "file_format", "shown"),
    [
        ("L", 90, "JPEG", (90, 90, 90)),
        ("CMYK", (0, 255, 255, 0), "TIFF", (255, 0, 0)),
        ("RGB", (255, 0, 0), "GIF", (255, 0, 0)),
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("LA", (0, 51), "PNG", (204, 204, 204)),
        ("I;16", 0x4000, "PNG", (64, 64, 64)),
    ],
)
def test_any_mode_loads_as_the_colour_it_shows_whatever_the_suffix(tmp_path, mode, colour, file_format, shown):
    Image.new(mode, (8, 8), colour).save(tmp_path / "x.jpg", file_format)
    assert read_image(tmp_path / "x.jpg").getpixel((4, 4)) == shown


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    noise().transpose(Image.Transpose.ROTATE_90).save(tmp_path / "x.png", exif=exif)
    assert difference(read_image(tmp_path / "x.png"), noise()) == 0


def test_real_awkward_files(data_dir):
    loaded = {path.name: read_image(path) for path in (data_dir / "awkward").glob("*.*")}
    assert {image.mode for image in loaded.values()} == {"RGB"}
    for name in loaded:
        if name.startswith("hopper") and "gray" not in name:
            assert difference(loaded[name], loaded["hopper.png"]) < 12, name
    assert np.unique(np.asarray(loaded["basn0g16.png"])).size > 200


def test_truncated_and_missing_files_are_named_up_front(tmp_path):
    noise().save(tmp_path / "good.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "good.jpg").read_bytes()[:-300])
    with pytest.raises(InputError, match=r"cut\.jpg.*gone\.jpg"):
        ImageSet([Sample(tmp_path / name, 0) for name in ("good.jpg", "cut.jpg", "gone.jpg")], PREPROCESSING)


def test_kept_and_streamed_images_are_the_preprocessed_picture(monkeypatch):
    monkeypatch.setattr(images, "MEMORY_BUDGET", 4 * 40 * 40)
    dataset = ImageSet([Sample(noise, 0), Sample(noise, 1)], PREPROCESSING)
    assert list(dataset.kept) == [0]
    expected = np.asarray(noise().resize((40, 40), Image.Resampling.BILINEAR))[4:36, 4:36]
    expected = torch.tensor(expected).permute(2, 0, 1)
    assert torch.equal(dataset[0][0], expected)
    assert torch.equal(dataset[1][0], expected)
    assert_close(PREPROCESSING(noise()), (expected / 255 - 0.5) / 0.25)


def test_keep_aspect_resizes_the_short_side():
    assert Preprocessing(32, 40, True, (0,) * 3, (1,) * 3).resize(noise(160, 80)).size == (80, 40)


@pytest.mark.parametrize("name", typing.get_args(Augmentation))
def test_each_augmentation_varies_the_crop(name):
    dataset = ImageSet([Sample(noise, 0)], PREPROCESSING, [name])
    crops = torch.stack([dataset[0][0] for _ in range(30)])
    assert (crops.dtype, crops.shape[1:]) == (torch.uint8, (3, 32, 32))
    assert len(crops.unique(dim=0)) > 1
