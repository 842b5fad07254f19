"""The loader benchmark's own logic. Nothing here asserts a speed."""

import json
import tempfile

import pytest
import torch

from benchmarks import loader
from benchmarks.ops import machine
from fgvc_fast.data import Preprocessing, read_dataset


@pytest.fixture(autouse=True)
def _quick(monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(machine, "SAMPLE_SECONDS", 0)
    monkeypatch.setattr(loader, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(loader, "copy_rate", lambda device: 9e6)
    monkeypatch.setattr(loader, "BATCH", 2)
    monkeypatch.setattr(loader, "STEPS_PER_TIMING", 1)


def test_it_times_every_side_and_leaves_only_its_results(tmp_path):
    loader.main(images=4, resize_to=40, image_size=32, seconds=0, backbone="test_resnet", output=tmp_path / "out.json")
    results = json.loads((tmp_path / "out.json").read_text())
    assert [row["size"] for row in results["images_per_second"]] == [32] * 5 + [16]
    for row in results["images_per_second"]:
        assert all(row[side] == sorted(row[side]) for side in ("ours", "pillow", "pillow_decoded"))
    assert results["copy_floor_images_per_second"] == 977  # 3,072 values of one byte in and two out, at 9 MB/s
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]


def test_the_waiting_share_compares_steps_with_and_without_the_loader(tmp_path, monkeypatch, device):
    def time_interleaved(calls, device):
        for call in calls.values():
            call()
        return {name: [3 if name == "ready" else 4] * 3 for name in calls}

    monkeypatch.setattr(loader, "time_interleaved", time_interleaved)
    monkeypatch.setattr(loader, "AUGMENTS", [("crop",)])
    preprocessing = Preprocessing(32, 40, False, (0.5,) * 3, (0.25,) * 3)
    shares = loader.waiting_shares(read_dataset(None).train[:4], preprocessing, tmp_path, device, "test_resnet")
    assert shares == {"resident: crop": 0.25, "pinned: crop": 0.25}
