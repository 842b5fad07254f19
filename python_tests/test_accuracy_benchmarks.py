import pytest
import torch

from benchmarks import regions
from benchmarks.cub20 import build_subset
from fgvc_fast.data import Preprocessing, read_dataset


def test_the_subset_keeps_its_species_and_their_split(tmp_path):
    lists = {
        "classes": "3 003.Sooty\n4 004.Ani\n5 005.Auklet\n",
        "images": "1 a.jpg\n2 b.jpg\n3 c.jpg\n4 d.jpg\n",
        "image_class_labels": "1 3\n2 4\n3 5\n4 5\n",
        "train_test_split": "1 1\n2 1\n3 1\n4 0\n",
        "bounding_boxes": "2 0 0 9 9\n4 0 0 9 9\n",
        "parts/part_locs": "2 1 0 0 0\n4 1 5 5 1\n4 2 6 6 1\n",
    }
    files = {f"{name}.txt": text for name, text in lists.items()} | {f"images/{name}.jpg": name for name in "abcd"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    dataset = read_dataset(build_subset(tmp_path, tmp_path / "subset"))
    assert dataset.classes == ["003.Sooty", "005.Auklet"]
    found = [(sample.source.read_text(), sample.label) for sample in dataset.train + dataset.held_out["test"]]
    assert found == [("a", 0), ("c", 1), ("d", 1)]
    assert (tmp_path / "subset/parts/part_locs.txt").read_text() == "4 1 5 5 1\n4 2 6 6 1\n"


def test_annotations_follow_the_image_into_the_crop():
    preprocessing = Preprocessing(224, 300, False, (0,) * 3, (1,) * 3)
    moved = regions.to_crop(torch.tensor([[300.0, 75.0], [76, 19]]), (600, 150), (300, 300), preprocessing)
    assert moved.tolist() == [[112, 112], [0, 0]]


def test_hit_rates():
    boxes = torch.tensor([[0, 0, 10, 10], [10, 0, 20, 10], [0, 10, 10, 20], [50, 50, 60, 60]])
    rates = regions.hit_rates(boxes, bird=torch.tensor([[0, 0], [30, 8]]), parts=torch.tensor([[12, 3]]))
    assert rates.tolist() == pytest.approx([0.5, 0.25])
