import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from fgvc_fast.data import list_dataset, read_dataset
from fgvc_fast.validation import InputError

PIXELS = torch.arange(3 * 4 * 5, dtype=torch.uint8).view(3, 4, 5) * 4
ARRAY = PIXELS.permute(1, 2, 0).numpy()


class Pairs(Dataset):
    def __init__(self, given, image=PIXELS, **attributes):
        self.given, self.image, self.reads = given, image, 0
        vars(self).update(attributes)

    def __len__(self):
        return len(self.given)

    def __getitem__(self, index):
        self.reads += 1
        return self.image, self.given[index]


def names(dataset, split="train"):
    return [dataset.classes[sample.label] for sample in dataset.splits[split]]


@pytest.mark.parametrize("image", [PIXELS, PIXELS / 255, ARRAY, ARRAY / 255, Image.fromarray(ARRAY).convert("RGBA")])
def test_any_kind_of_image_gives_its_picture_in_any_process(image):
    sample = pickle.loads(pickle.dumps(list_dataset(Pairs([0], image)).train[0]))
    assert np.array_equal(sample.picture(), ARRAY)
    assert sample.fingerprint() is None


@pytest.mark.parametrize(
    ("given", "attributes", "classes", "expected"),
    [
        ([10, 2, 10], {}, ["2", "10"], ["10", "2", "10"]),
        (torch.tensor([1, 0]), {"classes": ["z", "a"]}, ["z", "a"], ["a", "z"]),
        (np.array(["b", "a"]), {}, ["a", "b"], ["b", "a"]),
        ([0, 1], {"classes": ["crane", "crane"]}, ["0", "1"], ["0", "1"]),
        ([0, 1], {"labels": [1, 2]}, ["0", "1"], ["0", "1"]),
        ([1, 2], {"classes": ["a", "b"]}, ["1", "2"], ["1", "2"]),
    ],
)
def test_labels_and_their_names(given, attributes, classes, expected):
    dataset = list_dataset(Pairs(given, **attributes))
    assert (dataset.classes, names(dataset)) == (classes, expected)


def test_exposed_labels_spare_reading_the_images():
    labels = [index % 3 for index in range(300)]
    whole = Pairs(labels, targets=torch.tensor(labels))
    train = ConcatDataset([Subset(whole, range(100)), Subset(whole, range(100, 298))])
    dataset = read_dataset({"train": train, "val": Subset(whole, [299, 298])})
    assert (len(dataset.train), names(dataset, "validation")) == (298, ["2", "1"])
    assert whole.reads < 10


def test_a_label_that_differs_from_the_exposed_one_is_never_trained_on():
    dataset = list_dataset(Pairs([0, 1] + [0] * 98, targets=[0] * 100))
    with pytest.raises(InputError, match="item 1 of Pairs has the label 1, but was listed with 0"):
        dataset.train[1].picture()


def test_a_data_set_without_splits_gets_a_holdout():
    dataset = read_dataset(TensorDataset(PIXELS.expand(10, -1, -1, -1), torch.arange(10) % 2))
    assert (len(dataset.train), names(dataset, "validation").count("1")) == (8, 1)


@pytest.mark.parametrize("transform", [None, v2.PILToTensor()])
def test_image_folders_are_matched_by_class_name(tmp_path, transform):
    for index, name in enumerate(["train/a", "train/b", "train/c", "test/a", "test/c"]):
        (tmp_path / name).mkdir(parents=True)
        Image.new("L", (4, 4), index).save(tmp_path / name / "1.png")
    dataset = read_dataset({split: ImageFolder(tmp_path / split, transform) for split in ("test", "train")})
    assert [sample.label for sample in dataset.held_out["test"]] == [0, 2]
    assert dataset.held_out["test"][1].picture().getpixel((0, 0)) == (4, 4, 4)
    assert (dataset.train[0].fingerprint() is None) == bool(dataset.notes) == bool(transform)


SHARED = Pairs([0, 1, 1])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Pairs([0, 1, 1], PIXELS / 64 - 1), "not normalised"),
        (Pairs([0, 1, 1], PIXELS.long()), r"of uint8 or float, got torch.int64 \[3, 4, 5\]"),
        (Pairs([0.5, 1.0]), "label of item 0 of Pairs must be one integer or a name"),
        (TensorDataset(PIXELS), "must be a pair"),
        (Pairs([]), "every split needs images"),
        (iter([]), "must be a Dataset with a length"),
        ({"fit": SHARED}, "cannot tell which split 'fit' is"),
        ({"train": Subset(SHARED, [0, 1]), "test": Subset(SHARED, [1, 2])}, r"item 1 of Pairs \(train.*\(test"),
    ],
)
def test_an_unusable_data_set_is_explained(source, message):
    with pytest.raises(InputError, match=message):
        read_dataset(source).train[0].picture()
