import pytest

from fgvc_fast.data import list_dataset
from fgvc_fast.validation import InputError

CLEAN = "path,label,split\nx/1.jpg,007,train\nx/2 b.jpg,NA,train\nx/鸟.jpg,F/A-18 é,val\nx/4.jpg,007,test\n"


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    return list_dataset(tmp_path / "labels.csv")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").replace("\n", "\r").rstrip(),
        CLEAN.replace(",", " , ").replace("x/", ".\\x\\"),
        CLEAN.replace("\n", ",,\n,,,,\n\n"),
        CLEAN.replace("path,label,split", "My birds,,\n\nFile Name,CLASS,Set").replace("train", "Training"),
        CLEAN.replace("F/A-18 é", '"F/A-18\u00a0e\u0301"'),
        CLEAN.replace("007,test", "\u200b007\0,test"),
        CLEAN.replace("\nx/4", "\npath,label,split\nx/4"),
        "\n".join('"a,\nb",' * (n > 0) + "id," * (n == 0) + line for n, line in enumerate(CLEAN.splitlines())),
    ],
)
def test_a_table_reads_alike_however_it_was_saved(tmp_path, text):
    dataset = read(tmp_path, text)
    assert (dataset.classes, dataset.notes) == (["007", "F/A-18 é", "NA"], [])
    assert dataset.splits == {
        "train": [(tmp_path / "x/1.jpg", 0), (tmp_path / "x/2 b.jpg", 2)],
        "validation": [(tmp_path / "x/鸟.jpg", 1)],
        "test": [(tmp_path / "x/4.jpg", 0)],
    }


def test_columns_are_found_by_name_and_paths_may_be_absolute(tmp_path):
    dataset = read(tmp_path, f'class_id;label;split;path\n1;"a;b";;{tmp_path.parent}/1.jpg\n')
    assert (dataset.classes, dataset.splits) == (["a;b"], {"train": [(tmp_path.parent / "1.jpg", 0)]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header row"),
        ("1.jpg,a\n2.jpg,b\n", "needs a header row .* begins with '1.jpg,a'"),
        ("path,label\n", "lists no labelled images"),
        ("path,class,species\n", "'class' and 'species' could each be the label"),
        ("path,label\n\n1.jpg\n", "line 3: 1.jpg has no label"),
        ("path,label\n1.jpg,#N/A\n", "line 2: 1.jpg has no label, only the error #N/A"),
        ("path,label\n,a\n", "line 2: the path is empty"),
        ("path,label\n1.jpg,Gull, Herring\n", "line 2: more cells than the header"),
        ("path,label,\n1.jpg,Gull, Herring\n", "line 2: more cells than the header"),
        ('path,label,remark\n1.jpg,a,"open\n2.jpg,b,\n', "line 2: .*quotation mark"),
        ('path,label\n1.jpg,"a\n2.jpg,b"\n', "line 2: .*quotation mark"),
        ("path,label,split\n1.jpg,a,1\n", "line 2: the split must be train, val or test, got '1'"),
        ("path,label,split\n1.jpg,a,test\n2.jpg,a,\n", "line 3: the split must be"),
    ],
)
def test_an_unusable_table_is_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_refused_rather_than_guessed(tmp_path, encoding):
    with pytest.raises(InputError, match="not UTF-8"):
        read(tmp_path, "path,label\n1.jpg,é\n", encoding)


@pytest.mark.parametrize(
    ("text", "images", "note"),
    [
        ("path,label\n1.jpg,007\n2.jpg,7\n", 2, "'007' and '7' look alike"),
        ("path,label\n1.jpg,Blue Jay\n2.jpg,blue_jay\n", 2, "'Blue Jay' and 'blue_jay' look alike"),
        ("path,label\n1.jpg,Le Conte's\n2.jpg,Le-Conte’s\n", 2, "look alike"),
        ("path,label\n1.jpg,a\n1.jpg,a\n", 1, "1 rows of"),
        ("path,label,split\n1.jpg,a,train\n2.jpg,,test\n", 1, "have no label and are left out"),
        ("path,label,is_train\n1.jpg,a,0\n", 1, "no split column, and its columns ['is_train'] are not used"),
    ],
)
def test_what_may_be_a_mistake_is_noted(tmp_path, text, images, note):
    dataset = read(tmp_path, text)
    assert (len(dataset.train), dataset.held_out) == (images, {})
    assert note in dataset.notes[0]
