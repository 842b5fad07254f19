import itertools
import typing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision.transforms import v2

from fgvc_fast.config import Augmentation
from fgvc_fast.data import ImageSet, Preprocessing, Request, Sample, images, read_image
from fgvc_fast.validation import InputError

PREPROCESSING = Preprocessing(32, 40, False, (0.5, 0.4, 0.3), (0.25, 0.2, 0.3))
RAW = Preprocessing(8, 10, True, (0,) * 3, (1 / 255,) * 3)  # leaves the pixels' values as they are
AUGMENTATIONS = typing.get_args(Augmentation)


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


SAMPLES = [
    Sample(partial(noise, *size), label)
    for label, size in enumerate([(48, 40), (40, 41), (43, 40), (20, 90), (300, 100), (2, 90), (1, 1)])
]
EVERY = range(len(SAMPLES))


def load(image_set, *request):
    ((batch, _),) = image_set.batches([Request(*request)])
    return batch


def test_preprocessing_resizes_crops_the_centre_and_normalises():
    expected = torch.tensor(np.asarray(noise().resize((40, 40), Image.Resampling.BILINEAR))[4:36, 4:36]) / 255
    expected = (expected - torch.tensor(PREPROCESSING.mean)) / torch.tensor(PREPROCESSING.std)
    assert_close(PREPROCESSING(noise()), expected.permute(2, 0, 1))


@pytest.mark.parametrize("size", [(160, 80), (37, 91), (10, 10), (10, 13), (3, 48)])
def test_the_resize_is_torchvisions(size):
    assert RAW.resize(noise(*size)) == v2.Resize(10)(noise(*size))
    assert PREPROCESSING.resize(noise(*size)) == v2.Resize((40, 40))(noise(*size))


@pytest.mark.parametrize("size", [(53, 31), (10, 13), (7, 701)])
@pytest.mark.parametrize("keep_aspect", [False, True])
def test_the_window_is_what_the_model_sees(size, keep_aspect):
    preprocessing, picture = replace(RAW, keep_aspect=keep_aspect), noise(*size)
    seen = picture.resize((8, 8), Image.Resampling.BILINEAR, preprocessing.window(size))
    assert_close(preprocessing(picture), v2.PILToTensor()(seen).float(), rtol=0, atol=1)


@pytest.mark.parametrize("size", [(3, 500), (500, 3), (701, 7), (17, 1), (13, 302), (1, 5000)])
def test_a_strip_keeps_its_centre_and_stays_small(size):
    assert max(RAW.resize(noise(*size)).size) < 17 * 10
    uncut = v2.Compose([v2.Resize(10), v2.CenterCrop(8), v2.PILToTensor()])(noise(*size))
    assert_close(RAW(noise(*size)), uncut.float(), rtol=0, atol=1)


@pytest.mark.parametrize("keep_aspect", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_plain_batches_are_the_preprocessed_pictures(keep_aspect, dtype, device):
    preprocessing = replace(PREPROCESSING, keep_aspect=keep_aspect)
    order = [[6, 5, 4, 3], range(3), (2,)]
    batches = ImageSet(SAMPLES, preprocessing, device=device, dtype=dtype).batches(map(Request, order))
    for indices, (batch, labels) in zip(order, batches, strict=True):
        expected = torch.stack([preprocessing(SAMPLES[index].picture()) for index in indices])
        assert_close(batch, expected.to(device, dtype))
        assert_close(labels, torch.tensor(indices, device=device))
        assert batch.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("augment", [(), ("crop", "flip"), AUGMENTATIONS], ids=len)
def test_resident_prefetched_and_streamed_batches_are_identical(augment, device, monkeypatch):
    requests = [Request(np.roll(EVERY, step)[:5].tolist(), 5 * step, (None, 16)[step % 2]) for step in range(9)]

    def run(workers):
        preprocessing = replace(PREPROCESSING, keep_aspect=True)
        return list(ImageSet(SAMPLES, preprocessing, augment, device=device, workers=workers).batches(requests))

    resident = run(0)
    monkeypatch.setattr(images, "_capacity", lambda device: 0)
    assert_close(run(3), resident, rtol=0, atol=0)
    monkeypatch.setenv("FGVC_FAST_CACHE_GB", "0")
    assert_close(run(0), resident, rtol=0, atol=0)


def test_crops_and_flips_are_uniform_over_every_place():
    picture = torch.tensor(np.asarray(noise(12, 10))).permute(2, 0, 1).float()
    views = [
        picture[:, top : top + 8, left : left + 8].flip(axes)
        for top, left, axes in itertools.product(range(3), range(5), [(), (1,), (2,), (1, 2)])
    ]
    batch = load(ImageSet([Sample(partial(noise, 12, 10), 0)], RAW, ["crop", "flip", "vertical_flip"]), [0] * 6000)
    counts = [(batch == view).flatten(1).all(1).sum().item() for view in views]
    assert sum(counts) == 6000
    assert 60 < min(counts) <= max(counts) < 140  # four standard deviations


@pytest.mark.parametrize("augment", [*([name] for name in AUGMENTATIONS), AUGMENTATIONS], ids="+".join)
@pytest.mark.parametrize("size", [None, 19])
def test_an_image_depends_on_the_seed_and_its_number_alone(augment, size, device):
    def run(seed, *bounds):
        image_set = ImageSet(SAMPLES[:1], PREPROCESSING, augment, device=device, seed=seed)
        requests = [Request([0] * (end - start), 2**40 + start, size) for start, end in itertools.pairwise(bounds)]
        return torch.cat([batch for batch, _ in image_set.batches(requests)])

    state = torch.get_rng_state()
    whole = run(1, 0, 60)
    assert torch.equal(torch.get_rng_state(), state)
    assert len(whole.unique(dim=0)) > 1
    assert torch.equal(run(1, 7, 8, 9, 12, 31, 60), whole[7:])
    assert not torch.equal(run(2, 0, 60), whole)


@pytest.mark.parametrize("size", [5, 8, 13])
def test_another_size_shows_the_same_crop(size, device):
    image_set = ImageSet(SAMPLES, RAW, ["crop", "flip"], device=device)
    expected = F.interpolate(load(image_set, EVERY, 3), size, mode="bilinear", antialias=True)
    assert_close(load(image_set, EVERY, 3, size), expected, rtol=0, atol=1.01)  # rounded to uint8 along each axis


def test_nothing_reads_from_the_device():
    batch = load(ImageSet(SAMPLES, PREPROCESSING, AUGMENTATIONS, device="meta"), [0] * 500, 0, 16)
    assert (batch.device.type, batch.shape) == ("meta", (500, 3, 16, 16))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("gigabytes", ["1", "0"], ids=["cuda-resident", "cuda-pinned"])
def test_a_host_far_ahead_of_the_gpu_neither_waits_nor_overwrites(gigabytes, monkeypatch):
    monkeypatch.setenv("FGVC_FAST_GPU_CACHE_GB", gigabytes)
    image_set = ImageSet(SAMPLES, PREPROCESSING, AUGMENTATIONS, device="cuda")
    requests = [Request(EVERY, 7 * step) for step in range(8)]
    in_step = [batch.cpu() for batch, _ in image_set.batches(requests)]
    torch.cuda._sleep(2 * 10**9)
    torch.cuda.set_sync_debug_mode("error")
    try:
        ahead = [batch for batch, _ in image_set.batches(requests)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(torch.cat(ahead).cpu(), torch.cat(in_step))


def test_endless_requests_are_read_only_a_little_ahead():
    steps = itertools.count()
    batches = ImageSet(SAMPLES, PREPROCESSING, device="meta", workers=2).batches(Request([0]) for _ in steps)
    next(batches)
    batches.close()
    assert next(steps) == 4


def test_unusable_settings_are_refused():
    with pytest.raises(InputError, match="unknown augmentation 'color'; try colour"):
        ImageSet(SAMPLES, PREPROCESSING, ["color"])
    with pytest.raises(InputError, match="resize_to must be at least 32, got 31"):
        ImageSet(SAMPLES, replace(PREPROCESSING, resize_to=31))
