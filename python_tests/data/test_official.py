import shutil
from collections import Counter

import numpy as np
import pytest
import torchvision.datasets
from PIL import Image
from scipy.io import savemat

from fgvc_fast.cli import main
from fgvc_fast.data import Sample, list_dataset, read_dataset
from fgvc_fast.validation import InputError

CUB_LISTS = {
    "classes.txt": "1 001.Black footed\n2 002.Laysan\n",
    "images.txt": "1 a/one.jpg\n2 a/two 2.jpg\n7 b/three.jpg\n9 b/four.jpg\n",
    "image_class_labels.txt": "1 1\n2 1\n7 2\n9 2\n",
    "train_test_split.txt": "1 1\n2 0\n7 1\n9 0\n",
}
AIRCRAFT_LISTS = {
    "variants.txt": "F/A-18\nCessna 172\n",
    "images_variant_trainval.txt": "0000001 F/A-18\n0000002 Cessna 172\n",
    "images_variant_test.txt": "0000003 Cessna 172\n",
}
CARS = np.array(["Audi S4", "Ram C/V"], object)


def write(root, files):
    """Text is written as it is, a dict as a MATLAB file, and None as a file unlike any other."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            savemat(root / name, content)
        else:
            (root / name).write_bytes((name if content is None else content).encode())
    return root


def structs(fields, *rows):
    return np.array(list(rows), [(field, object) for field in fields.split()])


def found(dataset):
    return {
        split: [(sample.source.name, dataset.classes[sample.label]) for sample in samples]
        for split, samples in dataset.splits.items()
    }


LAYOUTS = {
    "cub": (
        CUB_LISTS | dict.fromkeys(f"images/{x}.jpg" for x in ("a/one", "a/one_rgb", "a/two 2", "b/three", "b/four")),
        {
            "train": [("one.jpg", "001.Black footed"), ("three.jpg", "002.Laysan")],
            "test": [("two 2.jpg", "001.Black footed"), ("four.jpg", "002.Laysan")],
        },
    ),
    "cars whole": (
        {
            "cars_annos.mat": {
                "class_names": CARS,
                "annotations": structs(
                    "relative_im_path class test",
                    ("car_ims/1.jpg", 1, 0),
                    ("car_ims/2.jpg", 2, 1),
                    ("car_ims/3.jpg", 2, 0),
                ),
            },
            **dict.fromkeys(f"car_ims/{number}.jpg" for number in "123"),
        },
        {"train": [("1.jpg", "Audi S4"), ("3.jpg", "Ram C/V")], "test": [("2.jpg", "Ram C/V")]},
    ),
    "cars halves": (
        {
            "devkit/cars_meta.mat": {"class_names": CARS},
            "devkit/cars_train_annos.mat": {"annotations": structs("class fname", (2, "1.jpg"), (1, "2.jpg"))},
            "cars_test_annos_withlabels.mat": {"annotations": structs("class fname", (1, "1.jpg"))},
            **dict.fromkeys(["cars_train/1.jpg", "cars_train/2.jpg", "cars_test/cars_test/1.jpg"]),
        },
        {"train": [("1.jpg", "Ram C/V"), ("2.jpg", "Audi S4")], "test": [("1.jpg", "Audi S4")]},
    ),
    "dogs": (
        {
            "train_list.mat": {"file_list": np.array(["n2-pug/1.jpg", "n1-chow/2.jpg"], object), "labels": [1, 2]},
            "test_list.mat": {"file_list": np.array(["n1-chow/3.jpg"], object), "labels": [2]},
            **dict.fromkeys(["Images/n2-pug/1.jpg", "Images/n1-chow/2.jpg", "Images/n1-chow/3.jpg"]),
        },
        {"train": [("1.jpg", "n2-pug"), ("2.jpg", "n1-chow")], "test": [("3.jpg", "n1-chow")]},
    ),
    "aircraft": (
        {f"data/{name}": text for name, text in AIRCRAFT_LISTS.items()}
        | dict.fromkeys(f"data/images/000000{number}.jpg" for number in "123"),
        {"train": [("0000001.jpg", "F/A-18"), ("0000002.jpg", "Cessna 172")], "test": [("0000003.jpg", "Cessna 172")]},
    ),
    "flowers": (
        {
            "imagelabels.mat": {"labels": [*range(1, 103), 102, 1]},
            "setid.mat": {"trnid": list(range(1, 103)), "valid": [104], "tstid": [103]},
            **dict.fromkeys(f"jpg/image_{number:05d}.jpg" for number in range(1, 105)),
        },
        {
            "train": [
                (f"image_{n:05d}.jpg", name) for n, name in enumerate(torchvision.datasets.Flowers102.classes, 1)
            ],
            "validation": [("image_00104.jpg", "pink primrose")],
            "test": [("image_00103.jpg", "blackberry lily")],
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_recognised_from_its_folder_or_the_parent(tmp_path, layout):
    files, expected = LAYOUTS[layout]
    dataset = read_dataset(write(tmp_path / "any name", files))
    assert (dataset.name, found(dataset), dataset.notes) == (layout.split()[0], expected, [])
    assert read_dataset(tmp_path) == dataset


@pytest.mark.parametrize(
    ("layout", "name"),
    [(layout, name) for layout, (files, _) in LAYOUTS.items() for name in files if not name.endswith(".jpg")],
)
def test_a_missing_or_damaged_annotation_file_is_named(tmp_path, layout, name):
    path = write(tmp_path, LAYOUTS[layout][0]) / name
    path.write_bytes(b"\xff<html>Not Found</html>" * 20)
    with pytest.raises(InputError, match=path.name):
        read_dataset(tmp_path)
    path.unlink()
    with pytest.raises(InputError, match=f"lacks .*{path.name}"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "Stanford Cars has cars_annos.mat and car_ims/"),
        (["car_ims/1.jpg"], "lacks cars_annos.mat; its official download is gone"),
        (["cars_train/1.jpg"], "lacks cars_test, devkit/cars_meta.mat, devkit/cars_train_annos.mat, cars_test_annos_w"),
        (["a/setid.mat", "b/car_ims/1.jpg"], "several data sets; choose .*a or .*b"),
    ],
)
def test_an_incomplete_folder_is_explained(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_dataset(write(tmp_path, dict.fromkeys(files)))


def test_cub_under_its_own_name_is_read_whatever_lies_beside_it(tmp_path):
    write(tmp_path / "CUB_200_2011", LAYOUTS["cub"][0])
    assert read_dataset(write(tmp_path, dict.fromkeys(["cars/car_ims/1.jpg"]))).name == "cub"


def test_a_copy_sorted_into_class_folders_is_read_as_those(tmp_path):
    files = ["devkit/cars_meta.mat", "cars_train/a/1.jpg", "cars_train/b/2.jpg", "cars_test/b/3.jpg"]
    dataset = read_dataset(write(tmp_path, dict.fromkeys(files)))
    assert (dataset.name, found(dataset)["test"]) == ("other", [("3.jpg", "b")])


@pytest.mark.parametrize("layout", ["cub", "aircraft"])
@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n"),
        lambda text: "\r".join(line.replace(" ", "\t", 1) if line[0].isdigit() else line for line in text.splitlines()),
    ],
)
def test_lists_read_alike_however_they_were_saved(tmp_path, layout, change):
    files, expected = LAYOUTS[layout]
    assert found(read_dataset(write(tmp_path, {name: x and change(x) for name, x in files.items()}))) == expected


@pytest.mark.parametrize(
    ("layout", "name", "content", "message"),
    [
        ("cub", "images.txt", "id path\n", "images.txt, line 1"),
        ("cub", "classes.txt", "", "classes.txt is empty"),
        ("cub", "classes.txt", "1 a\n1 b\n", "classes.txt, line 2"),
        ("cub", "image_class_labels.txt", "1 1\n2 1\n7 2\n", "image id 9 is in only one"),
        ("cub", "image_class_labels.txt", "1 1\n2 1\n7 2\n9 3\n", "image id 9 has the unknown value '3'"),
        ("cub", "train_test_split.txt", "1 1\n2 0\n7 yes\n9 0\n", "image id 7 has the unknown value 'yes'"),
        ("aircraft", "data/images_variant_test.txt", "0000003 A380\n", "0000003 has the variant 'A380'"),
        ("flowers", "imagelabels.mat", {"labels": list(range(104))}, "holds 0 where a number from 1 to 102"),
        (
            "cars halves",
            "cars_test_annos_withlabels.mat",
            {"annotations": structs("fname", ("1.jpg",))},
            "withlabels.mat holds no list 'annotations.class'",
        ),
    ],
)
def test_a_fault_in_the_annotations_is_located(tmp_path, layout, name, content, message):
    with pytest.raises(InputError, match=message):
        read_dataset(write(tmp_path, LAYOUTS[layout][0] | {name: content}))


def test_an_official_split_keeps_its_duplicates(tmp_path):
    files, expected = LAYOUTS["cars whole"]
    dataset = read_dataset(write(tmp_path, files | {"car_ims/1.jpg": "same", "car_ims/2.jpg": "same"}))
    assert found(dataset) == expected
    assert "the official splits share 1 images" in dataset.notes[0]


def test_the_aircraft_banner_is_removed(tmp_path):
    root = write(tmp_path / "fgvc-aircraft-2013b", LAYOUTS["aircraft"][0])
    photograph = Image.new("RGB", (50, 60))
    photograph.paste("blue", (0, 0, 50, 40))
    for path in root.rglob("*.jpg"):
        photograph.save(path, "PNG")
    sample = list_dataset(root).train[0]._replace(label=1)
    assert sample.fingerprint() != Sample(*sample).fingerprint()
    for each in (sample, list_dataset(torchvision.datasets.FGVCAircraft(tmp_path)).train[0]):
        assert each.picture().getcolors() == [(50 * 40, (0, 0, 255))]


def test_downloading(tmp_path, monkeypatch, capsys):
    def unpack(url, root):
        write(root / "fgvc-aircraft-2013b", LAYOUTS["aircraft"][0])

    def fail(*arguments, **options):
        raise RuntimeError("File not found or corrupted.")

    monkeypatch.setattr(torchvision.datasets.fgvc_aircraft, "download_and_extract_archive", unpack)
    monkeypatch.setattr(torchvision.datasets.flowers102, "download_and_extract_archive", fail)
    assert main(["download", "aircraft", str(tmp_path)]) == 0
    assert read_dataset(capsys.readouterr().out.split("--data ")[1].strip()).name == "aircraft"
    (tmp_path / "fgvc-aircraft-2013b/data/images/0000003.jpg").unlink()
    assert main(["download", "aircraft", str(tmp_path)]) == 2
    assert main(["download", "flowers", str(tmp_path)]) == 1
    assert "could not download flowers" in capsys.readouterr().err


def real(data_dir, tmp_path, name, *image_folders):
    """The real annotations, beside empty folders for the images."""
    shutil.copytree(data_dir / "annotations" / name, tmp_path, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for folder in (tmp_path, *tmp_path.rglob("*/")):
        folder.chmod(0o755)
    for folder in image_folders:
        (tmp_path / folder).mkdir(parents=True)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "folders", "classes", "sizes", "first"),
    [
        ("cub", [], 200, [5994, 5794], ("Black_Footed_Albatross_0009_34.jpg", "001.Black_footed_Albatross")),
        ("cars", ["car_ims"], 196, [8144, 8041], ("000001.jpg", "AM General Hummer SUV 2000")),
        ("cars", ["cars_train", "cars_test"], 196, [8144, 8041], ("00001.jpg", "Audi TTS Coupe 2012")),
        ("dogs", ["Images"], 120, [12000, 8580], ("n02085620_5927.jpg", "n02085620-Chihuahua")),
        ("aircraft", ["data/images"], 100, [6667, 3333], ("1025794.jpg", "707-320")),
        ("flowers102", ["jpg"], 102, [1020, 1020, 6149], ("image_06765.jpg", "pink primrose")),
    ],
)
def test_the_official_splits(data_dir, tmp_path, name, folders, classes, sizes, first):
    dataset = list_dataset(real(data_dir, tmp_path, name, *folders))
    assert len(set(dataset.classes)) == classes
    assert [len(samples) for samples in dataset.splits.values()] == sizes
    assert all({sample.label for sample in samples} == set(range(classes)) for samples in dataset.splits.values())
    assert len({sample.source for samples in dataset.splits.values() for sample in samples}) == sum(sizes)
    assert found(dataset)["train"][0] == first


def test_both_forms_of_cars_agree(data_dir, tmp_path):
    whole = list_dataset(real(data_dir, tmp_path / "whole", "cars", "car_ims"))
    halves = list_dataset(real(data_dir, tmp_path / "halves", "cars", "cars_train", "cars_test"))
    assert whole.classes == halves.classes
    for split, samples in whole.splits.items():
        assert Counter(sample.label for sample in samples) == Counter(sample.label for sample in halves.splits[split])


def test_flowers_match_torchvisions_reader(data_dir, tmp_path):
    ours = list_dataset(real(data_dir, tmp_path / "flowers-102", "flowers102", "jpg"))
    theirs = torchvision.datasets.Flowers102(tmp_path, "test", loader=lambda path: path)
    assert ours.held_out["test"] == list(theirs)
