import pytest

from fgvc_fast.data.builtin import draw_bird
from fgvc_fast.models import save


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def photos(tmp_path):
    """Five files of different shapes under `photos/`, in the order in which a folder is read."""
    paths = [tmp_path / "photos" / name for name in ("a.png", "b.JPG", "c 鸟.png", "more/d.png", "more/e.jpg")]
    for number, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True)
        draw_bird(number, number).resize((91 + 20 * number, 151 - 13 * number)).save(path)
    (tmp_path / "photos" / "notes.txt").write_text("not an image")
    (tmp_path / "photos" / "._a.png").write_text("nor this")
    return paths


@pytest.fixture
def model(tiny):
    """A model with awkward class names, also saved as `model.safetensors`."""
    model = tiny("se").eval()
    model.classes = ["F/A-18", "=1+1", 'say "hi", twice', "麻雀", "\x1b[2Jwiped\nline"]
    save(model, "model.safetensors")
    return model
