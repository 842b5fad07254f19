from collections import Counter

import pytest

from fgvc_fast.data import builtin, find_images, list_dataset, read_dataset
from fgvc_fast.validation import InputError


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def listed(samples):
    return [(sample.source.name, sample.label) for sample in samples]


def test_a_class_missing_from_validation_does_not_shift_labels(tmp_path):
    dataset = read_dataset(touch(tmp_path, *(f"train/{c}/{c}.jpg" for c in "abc"), "Val/a/a.jpg", "Val/c/c.jpg"))
    assert listed(dataset.held_out["validation"]) == [("a.jpg", 0), ("c.jpg", 2)]


def test_system_files_are_neither_images_nor_classes(tmp_path):
    junk = [".DS_Store", "a b/._x.jpg", "__MACOSX/a b/x.jpg", "a b/Thumbs.db", ".ipynb_checkpoints/x.jpg"]
    junk += ["鸟/.ipynb_checkpoints/x.jpg"]
    dataset = read_dataset(touch(tmp_path, "a b/1.JPG", "a b/deeper/2.png", "鸟/3.jpeg", "鸟/4.webp", *junk))
    assert dataset.classes == ["a b", "鸟"]
    found = sorted(listed(dataset.train + dataset.held_out["validation"]))
    assert found == [("1.JPG", 0), ("2.png", 0), ("3.jpeg", 1), ("4.webp", 1)]


@pytest.mark.parametrize("files", [["train/1.jpg"], ["freight_train/front/1.jpg"], ["train/1.jpg", "test_tube/1.jpg"]])
def test_a_class_can_be_named_like_a_split(tmp_path, files):
    dataset = read_dataset(touch(tmp_path, "bus/1.jpg", "bus/2.jpg", *files))
    assert dataset.classes == sorted({"bus", *(file.split("/")[0] for file in files)})


@pytest.mark.parametrize(
    ("train", "other", "split"),
    [("trainval", "test", "test"), ("TrainSet", "TestSet", "test"), ("train", "eval", "validation")],
)
def test_other_names_for_splits(tmp_path, train, other, split):
    dataset = read_dataset(touch(tmp_path, f"{train}/a/1.jpg", f"{train}/b/2.jpg", f"{other}/b/3.jpg"))
    assert listed(dataset.held_out[split]) == [("3.jpg", 1)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "found no images"),
        (["a/1.jpg", "a/2.jpg"], "at least two classes"),
        (["a/1.jpg", "b/notes.txt"], "class 'b' has no training images"),
        (["a/1.jpg", "b/1.jpg"], "every class has only one"),
        (["fit/a/1.jpg", "fit/b/1.jpg", "check/a/1.jpg"], "could be splits or classes"),
        (["train/a/1.jpg", "train/b/1.jpg", "extra/a/1.jpg"], "cannot tell which split .*extra is"),
        (["train/1.jpg", "test/1.jpg"], "found no images in class folders"),
        (["train/1.jpg", "test/1.jpg", "train.csv"], "found no images in class folders.*labels from .*train.csv"),
        (["images/1.jpg", "images/2.jpg", "labels.csv"], "at least two classes.*labels from .*labels.csv"),
        (["test/a/1.jpg", "test/b/1.jpg"], "no training split, only test"),
        (["train/a/1.jpg", "train/b/1.jpg", "test/c/1.jpg"], "class 'c' has no training images, but is"),
    ],
)
def test_unusable_folders_are_explained(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_dataset(touch(tmp_path, *files))


def test_an_unlabelled_test_folder_is_left_out_with_a_note(tmp_path):
    touch(tmp_path, "train/a/1.jpg", "train/a/2.jpg", "train/b/3.jpg", "test/4.jpg", "test/5.jpg")
    dataset = read_dataset(tmp_path)
    assert list(dataset.held_out) == ["validation"]
    assert dataset.notes == [f"2 images directly in {tmp_path / 'test'} have no class and are left out"]


def test_data_can_be_listed_without_a_training_split(tmp_path):
    dataset = list_dataset(touch(tmp_path, "test/a/1.jpg", "val/b/2.jpg"))
    assert dataset.classes == ["a", "b"]
    found = {split: listed(samples) for split, samples in dataset.splits.items()}
    assert found == {"validation": [("2.jpg", 1)], "test": [("1.jpg", 0)]}


def test_links_are_followed_but_never_back_up(tmp_path):
    touch(tmp_path, "data/a/1.jpg", "data/b/2.jpg", "elsewhere/3.jpg")
    (tmp_path / "data/a/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/a/up").symlink_to(tmp_path / "data")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data/a")
    assert [path.name for path in find_images(tmp_path / "data/a")] == ["1.jpg", "3.jpg"]


def test_a_holdout_is_stratified_repeatable_and_hides_the_test_split():
    whole = read_dataset(None)
    split = whole.with_holdout(0.25)
    assert list(split.held_out) == ["validation"]
    assert set(Counter(sample.label for sample in split.held_out["validation"]).values()) == {25}
    assert Counter(split.train + split.held_out["validation"]) == Counter(whole.train)
    assert whole.with_holdout(0.25) == split


def test_builtin_species_differ_only_at_their_parts():
    first, last = builtin.draw_bird(0, seed=3), builtin.draw_bird(7, seed=3)
    pixels = [(x, y) for x in range(builtin.SIDE) for y in range(builtin.SIDE)]
    changed = [pixel for pixel in pixels if first.getpixel(pixel) != last.getpixel(pixel)]
    discs = builtin.part_places(3).values()
    assert 0 < len(changed) < 0.03 * len(pixels)
    assert all(any(abs(complex(x - cx, y - cy)) <= r + 2 for cx, cy, r in discs) for x, y in changed)
