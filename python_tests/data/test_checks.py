import os
import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from fgvc_fast.cli import main
from fgvc_fast.data import decode, read_dataset, read_image, upright_rgb
from fgvc_fast.validation import InputError


def draw(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        generator = np.random.default_rng(list(name.encode()))
        Image.fromarray(generator.integers(0, 256, (16, 16, 3), np.uint8)).save(root / name)
    return root


def names(samples):
    return [sample.source.name for sample in samples]


@pytest.fixture
def birds(tmp_path):
    return draw(tmp_path, "train/a/1.png", "train/b/2.png", "val/a/3.png", "test/a/4.png", "test/b/5.png")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("gone.png,a,test", r"gone\.png is missing"),
        ("train,a,test", "train is missing"),
        ("./train/a/1.png,a,test", r"one image is listed as .*1\.png \(train, 'a'\), .*1\.png \(test, 'a'\)"),
        ("train/a/1.png,b,train", r"one image is listed as .*\(train, 'a'\), .*\(train, 'b'\)"),
        ("\n".join(f"{n}.png,a,train" for n in range(5)), "2.png is missing; and 2 more"),
    ],
)
def test_faults_in_a_list_stop_a_run_before_it_decodes(birds, rows, message):
    (birds / "list.csv").write_text(f"path,label,split\ntrain/a/1.png,a,train\ntrain/b/2.png,b,train\n{rows}")
    with pytest.raises(InputError, match=message):
        read_dataset(birds / "list.csv")


@pytest.mark.parametrize("copy", [shutil.copyfile, os.link, os.symlink])
def test_copies_in_other_splits_are_not_scored(birds, copy):
    copy(birds / "train/a/1.png", birds / "test/b/leak.png")
    copy(birds / "test/a/4.png", birds / "val/a/peek.png")
    dataset = read_dataset(birds)
    found = {split: names(samples) for split, samples in dataset.splits.items()}
    assert found == {"train": ["1.png", "2.png"], "validation": ["3.png"], "test": ["4.png", "5.png"]}
    assert dataset.notes[0].startswith("1 test and 1 validation images are not scored")


def test_files_that_differ_in_one_byte_are_not_copies(birds):
    (birds / "train/a/1.png").write_bytes(b"a" + bytes(999))
    (birds / "test/a/4.png").write_bytes(b"b" + bytes(999))
    assert read_dataset(birds).notes == []


def test_a_holdout_has_no_copy_of_a_training_image(tmp_path):
    draw(tmp_path, "a/1.png", "b/2.png", "b/3.png")
    shutil.copyfile(tmp_path / "a/1.png", tmp_path / "a/1 (copy).png")
    assert [sample.label for sample in read_dataset(tmp_path).held_out["validation"]] == [1]


def test_scoring_only_on_training_images_is_refused(tmp_path):
    shutil.copytree(draw(tmp_path / "train", "a/1.png", "b/2.png"), tmp_path / "test")
    with pytest.raises(InputError, match="every held-out image is a copy"):
        read_dataset(tmp_path)


def test_check_data_counts_sound_data(birds, capsys):
    assert main(["check-data", "--data", str(birds)]) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "train validation test class",
        "1 1 1 a",
        "1 0 1 b",
        "2 1 2 in 2 classes",
        "faults: none",
    ]


def test_check_data_reports_every_fault_at_once(birds, capsys):
    draw(birds, "test/new\x1b[2J/6.png")
    Image.open(birds / "train/a/1.png").save(birds / "test/a/resaved.bmp")
    shutil.copyfile(birds / "train/b/2.png", birds / "train/a/mislabelled.png")
    (birds / "val/a/cut.png").write_bytes((birds / "val/a/3.png").read_bytes()[:300])
    (birds / "val/a/gone.png").symlink_to("nowhere")
    (birds / "val/a/page.jpg").write_text("<html>")
    assert main(["check-data", str(birds)]) == 2
    output = capsys.readouterr().out
    faults = [line for line in output.splitlines() if line.startswith("fault: ")]
    for fault, name in zip(faults, ["6.png", "cut", "gone", "page", "resaved", "mislabelled"], strict=True):
        assert name in fault
    assert "\x1b" not in output


@pytest.mark.parametrize("pillows_limit", [Image.MAX_IMAGE_PIXELS, None])
def test_an_image_over_the_pixel_limit_is_refused_from_its_header(tmp_path, monkeypatch, pillows_limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    content = bytearray((draw(tmp_path, "huge.png") / "huge.png").read_bytes())
    content[16:24] = struct.pack(">II", 20_000, decode.MAX_PIXELS // 20_000 + 1)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    with pytest.raises(InputError, match=r"huge\.png: it has more than 178,956,970 pixels"):
        read_image(tmp_path / "huge.png")


def test_postscript_is_never_run(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "x.jpg", "EPS")
    with pytest.raises(InputError, match="PostScript"):
        read_image(tmp_path / "x.jpg")


def test_transparency_in_16_bit_grey_lies_on_white():
    image = Image.fromarray(np.array([[0x4000, 0x4001]], np.uint16))
    image.info["transparency"] = 0x4001
    assert np.asarray(upright_rgb(image))[0, :, 0].tolist() == [64, 255]
