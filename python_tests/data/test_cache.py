import os
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from fgvc_fast.data import ImageSet, Preprocessing, Request, Sample, cache, cache_folder
from fgvc_fast.validation import InputError

PREPROCESSING = Preprocessing(32, 40, False, (0.5,) * 3, (0.25,) * 3)
PICTURE_BYTES = 3 * 40 * 40


@dataclass
class Counted:
    """A sample that records each time that it is read."""

    number: int
    reads: list
    width: int = 40
    label: int = 0

    def fingerprint(self):
        return f"{self.number} {self.width}"

    def picture(self):
        self.reads.append(self.number)
        return Image.fromarray(np.random.default_rng(self.number).integers(0, 256, (40, self.width, 3), np.uint8))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FGVC_FAST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def decoded(numbers, preprocessing=PREPROCESSING, width=40):
    """Which of these samples had to be read in order to load them, once the batch is found to be right."""
    reads = []
    samples = [Counted(number, reads, width) for number in numbers]
    image_set = ImageSet(samples, preprocessing)
    up_front = sorted(reads)
    assert_right(image_set)
    return up_front


def assert_right(image_set):
    ((batch, _),) = image_set.batches([Request(range(len(image_set)))])
    assert_close(batch, torch.stack([image_set.preprocessing(sample.picture()) for sample in image_set.samples]))


def packs(folder):
    return sorted(folder.glob("*.fgvcpack"))


def limit_to(monkeypatch, pictures):
    monkeypatch.setenv("FGVC_FAST_CACHE_GB", str(pictures * PICTURE_BYTES / 1e9))


def test_each_picture_is_decoded_once_whatever_list_it_is_in(folder):
    assert decoded([0, 1, 2]) == [0, 1, 2]
    assert decoded([0, 1, 2]) == decoded([0, 1, 2], replace(PREPROCESSING, image_size=20, mean=(0, 0, 0))) == []
    assert len(packs(folder)) == 1
    assert decoded([2, 3, 0, 0]) == [3]
    assert folder.stat().st_mode & 0o077 == 0


def test_other_settings_or_versions_decode_again(monkeypatch):
    decoded([0], width=50)
    assert decoded([0], replace(PREPROCESSING, resize_to=41), 50) == [0]
    assert decoded([0], replace(PREPROCESSING, keep_aspect=True), 50) == [0]
    monkeypatch.setattr(cache, "__version__", "99")
    assert decoded([0], width=50) == [0]


def test_a_file_replaced_with_its_size_and_time_kept_is_read_again_and_its_folder_is_untouched(tmp_path):
    path = tmp_path / "data" / os.fsdecode(b"\xe9 \xe9\xb8\x9f.bmp")
    path.parent.mkdir()
    for colour in ("red", "blue"):
        Image.new("RGB", (9, 9), colour).save(tmp_path / "new.bmp")
        os.utime(tmp_path / "new.bmp", (1, 1))
        (tmp_path / "new.bmp").replace(path)
        assert_right(ImageSet([Sample(path, 0)], PREPROCESSING))
        assert list(path.parent.iterdir()) == [path]
        time.sleep(0.02)  # a tick of the file system's clock


def test_pictures_without_a_fingerprint_are_read_once_and_not_kept(folder, monkeypatch):
    monkeypatch.setattr(Counted, "fingerprint", lambda self: None)
    reads = []
    next(ImageSet([Counted(0, reads)], PREPROCESSING).batches([Request([0])]))
    assert reads == [0]
    assert decoded([1, 2]) == [1, 2]
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("limit", ["", "0"])
def test_every_bad_file_is_named_up_front(tmp_path, folder, limit, monkeypatch):
    monkeypatch.setenv("FGVC_FAST_CACHE_GB", limit)
    samples = [Sample(tmp_path / f"{name}.jpg", 0) for name in ("cut", "good", "text", "empty", "gone")]
    for sample in samples:
        Counted(0, []).picture().save(sample.source)
    ImageSet(samples, PREPROCESSING)
    before = packs(folder)
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-300])
    (tmp_path / "text.jpg").write_text("not found")
    (tmp_path / "empty.jpg").write_text("")
    with pytest.raises(InputError, match=r"cut\.jpg.*text\.jpg.*empty\.jpg"):
        ImageSet(samples, PREPROCESSING)
    (tmp_path / "gone.jpg").unlink()
    with pytest.raises(InputError, match=r"cut\.jpg.*text\.jpg.*empty\.jpg.*gone\.jpg"):
        ImageSet(samples, PREPROCESSING)
    assert packs(folder) == before


def test_a_flood_of_bad_files_is_counted(tmp_path):
    with pytest.raises(InputError, match=r"/19\.jpg[^;]*; and 5 more$"):
        ImageSet([Sample(tmp_path / f"{number}.jpg", 0) for number in range(25)], PREPROCESSING)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[3:],
        lambda data: bytes(len(data)),
        lambda data: data[:-8] + b"\xff" * 8,
        lambda data: data[:-16] + b"\x02" + data[-15:],
    ],
    ids=["empty", "cut", "headless", "zeroed", "count", "version"],
)
def test_a_damaged_pack_is_rebuilt(folder, damage):
    decoded([0, 1])
    (path,) = packs(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert decoded([0, 1]) == [0, 1]
    assert decoded([0, 1]) == []


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_build_leaves_no_pack_no_lock_and_after_the_next_no_litter(folder):
    fatal = Counted(99, SimpleNamespace(append=lambda _: os.kill(os.getpid(), signal.SIGKILL)))
    if (child := os.fork()) == 0:
        try:
            ImageSet([*(Counted(number, []) for number in range(99)), fatal], PREPROCESSING)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    (partial,) = packs(folder)
    assert partial.stat().st_size > PICTURE_BYTES
    assert decoded(range(100)) == list(range(100))
    assert len(packs(folder)) == 1
    assert not partial.exists()


def test_simultaneous_users_build_once_and_a_finished_pack_needs_no_wait(folder):
    start = threading.Barrier(4)

    def rank(_):
        start.wait()
        return decoded(range(50))

    with ThreadPoolExecutor(4) as pool:
        assert sorted(map(len, pool.map(rank, range(4)))) == [0, 0, 0, 50]
    with cache_folder.CacheFolder().sole_writer():
        assert decoded(range(50)) == []


def test_a_disk_that_fills_up_leaves_nothing_and_the_images_stream(folder, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200 * PICTURE_BYTES, limits[1]))
    try:
        image_set = ImageSet([Counted(number, []) for number in range(210)], PREPROCESSING)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in caplog.text
    assert packs(folder) == []
    assert_right(image_set)


def test_a_folder_that_cannot_be_made_streams(folder, caplog):
    folder.write_text("a file")
    assert decoded([0]) == decoded([0]) == [0]
    assert f"cannot cache images in {folder}" in caplog.text


def test_the_cache_takes_at_most_half_of_the_free_space(folder, monkeypatch):
    monkeypatch.setattr(cache_folder.shutil, "disk_usage", lambda _: SimpleNamespace(free=7 * PICTURE_BYTES))
    decoded(range(4))
    assert packs(folder) == []
    decoded(range(3))
    assert len(packs(folder)) == 1


def test_the_least_recently_used_packs_make_room_and_other_files_stay(folder, monkeypatch):
    limit_to(monkeypatch, 2.5)
    folder.mkdir()
    (folder / "mine.bin").write_bytes(bytes(9 * PICTURE_BYTES))
    os.utime(folder / "mine.bin", (1, 1))
    for number in (0, 1, 0, 2):
        decoded([number])
        time.sleep(0.02)
    decoded(range(3, 6))  # could never fit, so it removes nothing
    assert (decoded([0]), decoded([2]), decoded([1])) == ([], [], [1])
    assert len(packs(folder)) == 2
    assert (folder / "mine.bin").exists()


def test_a_pack_in_use_stays_and_survives_the_clearing_of_the_cache(folder, monkeypatch):
    limit_to(monkeypatch, 1.5)
    in_use = ImageSet([Counted(0, [])], PREPROCESSING)
    (path,) = packs(folder)
    decoded([1])
    assert packs(folder) == [path]
    path.unlink()
    assert_right(in_use)


def test_packs_unused_for_two_weeks_go_at_the_next_build(folder):
    for number, days in enumerate((13, 15)):
        before = packs(folder)
        decoded([number])
        (new,) = set(packs(folder)) - set(before)
        os.utime(new, (time.time() - days * 24 * 3600,) * 2)
    decoded([2])
    assert (decoded([0]), decoded([1])) == ([], [1])


def test_the_limit_holds_for_pictures_that_turn_out_large(folder, monkeypatch):
    limit_to(monkeypatch, 6.5)
    decoded([9])
    keeping = replace(PREPROCESSING, keep_aspect=True)
    decoded([0, 1], keeping, 120)
    assert [path.stat().st_size // PICTURE_BYTES for path in packs(folder)] == [6]
    decoded([2, 3], keeping, 160)
    assert sum(path.stat().st_size for path in packs(folder)) < 6.5 * PICTURE_BYTES


@pytest.mark.parametrize("text", ["10GB", "-1", "nan"])
def test_a_limit_that_is_not_a_size_is_refused(monkeypatch, text):
    monkeypatch.setenv("FGVC_FAST_CACHE_GB", text)
    with pytest.raises(InputError, match=f"FGVC_FAST_CACHE_GB must be a number of gigabytes, got '{text}'"):
        decoded([0])


def test_the_argument_then_the_variable_then_the_user_choose_the_folder(tmp_path, folder, monkeypatch):
    assert cache_folder.CacheFolder(tmp_path).path == tmp_path
    assert cache_folder.CacheFolder().path == folder
    monkeypatch.delenv("FGVC_FAST_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder.CacheFolder().path == tmp_path / "fgvc_fast" / "images"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder.CacheFolder().path == tmp_path / ".cache" / "fgvc_fast" / "images"
