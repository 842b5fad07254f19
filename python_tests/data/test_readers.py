from collections import Counter

import pytest

from fgvc_fast.data import builtin, list_dataset, read_dataset
from fgvc_fast.validation import InputError

CUB_LISTS = {
    "classes.txt": "1 001.Black footed\n2 002.Laysan\n",
    "images.txt": "1 a/one.jpg\n2 a/two 2.jpg\n7 b/three.jpg\n9 b/four.jpg\n",
    "image_class_labels.txt": "1 1\n2 1\n7 2\n9 2\n",
    "train_test_split.txt": "1 1\n2 0\n7 1\n9 0\n",
}


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def listed(samples):
    return [(sample.source.name, sample.label) for sample in samples]


def write_cub(root, change=lambda text: text, **replaced):
    for name, text in CUB_LISTS.items():
        (root / name).write_bytes(change(replaced.get(name.removesuffix(".txt"), text)).encode())
    return root


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n"),
        lambda text: "\n".join(line.replace(" ", "\t", 1) for line in reversed(text.splitlines())),
    ],
)
def test_cubs_lists_decide_however_they_were_saved(tmp_path, change):
    dataset = list_dataset(write_cub(touch(tmp_path, "images/a/one_rgb.jpg"), change))
    assert dataset.classes == ["001.Black footed", "002.Laysan"]
    assert listed(dataset.train) == [("one.jpg", 0), ("three.jpg", 1)]
    assert listed(dataset.held_out["test"]) == [("two 2.jpg", 0), ("four.jpg", 1)]


@pytest.mark.parametrize(
    ("replaced", "message"),
    [
        ({"images": "id path\n"}, "images.txt, line 1"),
        ({"classes": ""}, "classes.txt is empty"),
        ({"classes": "1 a\n1 b\n"}, "classes.txt, line 2"),
        ({"image_class_labels": "1 1\n2 1\n7 2\n"}, "image id 9 is in only one"),
        ({"image_class_labels": "1 1\n2 1\n7 2\n9 3\n"}, "image id 9 has the unknown value '3'"),
        ({"train_test_split": "1 1\n2 0\n7 yes\n9 0\n"}, "image id 7 has the unknown value 'yes'"),
    ],
)
def test_a_fault_in_cubs_lists_is_located(tmp_path, replaced, message):
    with pytest.raises(InputError, match=message):
        read_dataset(write_cub(tmp_path, **replaced))


def test_missing_cub_lists_are_named(tmp_path):
    (write_cub(tmp_path) / "classes.txt").unlink()
    with pytest.raises(InputError, match=r"lacks classes\.txt"):
        read_dataset(tmp_path)


def test_the_official_cub_split(data_dir):
    dataset = list_dataset(data_dir / "annotations" / "cub")
    assert (len(dataset.classes), len(dataset.train), len(dataset.held_out["test"])) == (200, 5994, 5794)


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
        (["cars_train/1.jpg", "cars_test/1.jpg"], "found no images in class folders"),
        (["train/a/1.jpg", "train/b/1.jpg", "test/c/1.jpg"], "class 'c' has no training images, but is"),
    ],
)
def test_unusable_folders_are_explained(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_dataset(touch(tmp_path, *files))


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
