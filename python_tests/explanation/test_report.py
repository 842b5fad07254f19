"""The run report: right, self-contained, and safe whatever the names."""

import base64
import json
import shutil
from collections import Counter
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

import fgvc_fast
from fgvc_fast import cli
from fgvc_fast.data import Sample
from fgvc_fast.data.builtin import draw_bird
from fgvc_fast.engine import evaluate
from fgvc_fast.engine.evaluation import ClassAccuracy, Confusion, Evaluation, ScoredImage
from fgvc_fast.engine.scoring import Score
from fgvc_fast.explanation import reports
from fgvc_fast.explanation.charts import training_charts
from fgvc_fast.validation import InputError

CLASSES = ["<script>alert(1)", '"><img src=x onerror=alert(1)>', "{{ 7 * 7 }} &amp; $x$", "麻雀"]


class Page(HTMLParser):
    """A page's tags, its images, and the text of each element."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.images = [attributes for tag, attributes in self.tags if tag == "img"]

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("private")
    for split in ("train", "test"):
        for label, name in enumerate(CLASSES):
            (folder := root / "data" / split / name).mkdir(parents=True)
            for number in range(3):
                draw_bird(label, 100 * len(split) + 10 * label + number).save(
                    folder / f'<i>"{number}.jpg', comment="GPS"
                )
    draw_bird(0, 0).save(root / "data" / "train" / "loose.jpg")  # which a note names with its folder
    settings = {"backbone": "test_resnet", "pretrained": False, "image_size": 64, "epochs": 2, "batch_size": 4}
    return fgvc_fast.train(model="osme_mamc", data=root / "data", out=root / "<u>run", **settings).checkpoint.parent


@pytest.fixture
def copied(run, tmp_path):
    return shutil.copytree(run, tmp_path / run.name)


def test_the_page_holds_the_runs_figures_as_text_and_nothing_from_outside(run, copied):
    assert cli.main(["report", str(copied)]) == 0
    page, result = Page(copied / "report.html"), evaluate(run)
    assert f"{json.loads((run / 'result.json').read_text())['top1']:.1f}%" in page.texts
    for row in result.per_class:
        start = page.texts.index(row.label)
        assert page.texts[start : start + 3] == [row.label, f"{row.top1:.1f}%", "3"]
    wrong = sorted((image.probability for image in result.images if image.label != image.predicted), reverse=True)
    assert wrong
    assert [text for text in page.texts if text.startswith("with ")] == [f"with {chance:.1%}" for chance in wrong]
    captions = Counter(image["alt"] for image in page.images)
    assert captions["Training loss"] == 1
    assert captions["branch 1"] == captions["branch 2"] == len(wrong)
    assert captions['<i>"0.jpg']

    assert not {"script", "i", "u", "link"} & {tag for tag, _ in page.tags}
    assert all(image.keys() == {"src", "alt"} and image["src"].startswith("data:image/") for image in page.images)
    assert all(attributes["href"].startswith("#") for tag, attributes in page.tags if tag == "a")
    assert not any(b"GPS\xff" in base64.b64decode(image["src"].partition(",")[2]) for image in page.images)
    assert any("directly in data/train have" in text for text in page.texts)
    assert not any(run.parent.name in text for text in page.texts)


def test_only_an_earlier_report_is_replaced(copied):
    page = reports.report(copied)
    assert reports.report(copied / "model.safetensors") == page
    before = (copied / "result.json").read_bytes()
    assert cli.main(["report", str(copied), "--out", str(copied / "result.json")]) == 2
    assert (copied / "result.json").read_bytes() == before


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "has no result.json"), ("{", "cannot read"), ("[]", "cannot read"), ('{"format_version": 9}', "upgrade")],
)
def test_a_folder_without_a_finished_run_is_refused(tmp_path, content, message):
    if content:
        (tmp_path / "result.json").write_text(content)
    with pytest.raises(InputError, match=message):
        reports.report(tmp_path)


FIRST_RELEASE = """{
"format_version": 1, "top1": 25.0, "checkpoint": "model.safetensors", "split": "validation",
"scores": {"validation": {"standard": {"top1": 25.0, "top5": 100.0, "images": 4}}},
"history": [{"epoch": 1, "losses": {"cross_entropy": 1.4}, "images_per_second": 616.5}],
"config": {
  "model": "osme_mamc", "options": {"label_smoothing": 0.0}, "data": DATA, "out": "/runs/a", "recipe": "default",
  "dataset": "other", "backbone": "test_resnet.r160_in1k", "pretrained": false, "image_size": 64, "resize_ratio": 1.34,
  "keep_aspect": false, "augment": ["crop", "flip"], "holdout": null, "epochs": 1, "batch_size": 8,
  "optimizer": "adamw", "lr": 0.001, "head_lr": 0.005, "weight_decay": 0.05, "clip_grad_norm": null, "warmup": 0.1,
  "schedule": "cosine", "decay_every": 30.0, "decay_at": [], "decay_factor": 0.1,
  "phases": [{"share": 1.0, "freeze_backbone": false, "lr_scale": 1.0, "weight_decay": null}],
  "seed": 0, "device": null, "precision": "float32", "compile": null, "workers": null, "log_every": 20},
"environment": {"device": "cpu", "versions": {"fgvc_fast": "0.1.0"}, "backends": {}},
"notes": ["the score is on a validation split, not a test split"], "seconds": 0.2}"""


def test_a_run_of_the_first_release_is_scored_on_what_it_held_out_and_reported(run, copied):
    (copied / "result.json").write_text(FIRST_RELEASE.replace("DATA", json.dumps(str(run.parent / "data" / "train"))))
    (copied / "metrics.jsonl").unlink()
    held_out = [image.sample.source.stem[-1] for image in evaluate(copied).images]
    assert held_out == ["1", "1", "0", "1"]  # as release 0.1.0 drew them
    assert "Training loss" in [image["alt"] for image in Page(reports.report(copied)).images]


def test_ten_thousand_classes_are_all_listed_in_a_small_page(copied, monkeypatch):
    names = [f"{number:05}.Genus_species" for number in range(10_000)]
    sample = Sample(lambda: draw_bird(0, 0), 0)
    images = [ScoredImage(sample, name, CLASSES[0], 0.5) for name in names]
    rows, pairs = [ClassAccuracy(name, 0, 1) for name in names], [Confusion(name, CLASSES[0], 1) for name in names]
    monkeypatch.setattr(
        reports, "evaluate", lambda *_, **__: Evaluation("test", Score(0, 0, 10_000), images, rows, pairs)
    )
    path = reports.report(copied)
    assert set(names) <= set(Page(path).texts)
    assert path.stat().st_size < 2e6


def test_a_faultless_model_has_no_mistakes_to_show(copied, monkeypatch):
    images = [ScoredImage(None, name, name, 1.0) for name in CLASSES]
    rows = [ClassAccuracy(name, 100, 1) for name in CLASSES]
    monkeypatch.setattr(reports, "evaluate", lambda *_, **__: Evaluation("test", Score(100, 100, 4), images, rows, []))
    assert Page(reports.report(copied)).texts.count("No image was misclassified.") == 2


def test_curves_show_every_loss_term_and_any_validation():
    rows = [{"epoch": epoch, "losses": {"part": 1, "ranking": 2}, "images_per_second": 9} for epoch in (1, 2)]
    assert "Validation accuracy, %" not in dict(training_charts(rows))
    rows[1]["validation"] = {"top1": 50, "top5": 80}
    texts = {title: set(ElementTree.fromstring(svg).itertext()) for title, svg in training_charts(rows)}
    assert {"total", "part", "ranking"} <= texts["Training loss"]
    assert {"top-1", "top-5", "80"} <= texts["Validation accuracy, %"]
