import itertools
import signal

import pytest

import fgvc_fast
from fgvc_fast.data import builtin
from fgvc_fast.engine.step import TrainStep


@pytest.fixture(scope="session")
def birds(tmp_path_factory):
    """Three classes: 9 training images, so that a batch of 4 leaves one over, and 6 test images."""
    root = tmp_path_factory.mktemp("鸟 birds")
    for seed in range(15):
        folder = root / ("train" if seed < 9 else "test") / f"species {seed % 3}"
        folder.mkdir(parents=True, exist_ok=True)
        builtin.draw_bird(seed % 3, seed).save(folder / f"{seed}.png")
    return root


@pytest.fixture(autouse=True)
def _private_compile_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def train(birds, tmp_path, monkeypatch):
    """Trains a very small model, for three steps an epoch."""
    monkeypatch.chdir(tmp_path)
    tiny = {"backbone": "test_resnet", "pretrained": False, "image_size": 64, "epochs": 1, "batch_size": 4}
    fixed = {"data": birds, "device": "cpu", "precision": "float32"}
    return lambda **settings: fgvc_fast.train(**tiny | fixed | settings)


@pytest.fixture
def during_step(monkeypatch):
    """Arranges for `action(train_step)` at the start of the step that is `number` steps from now."""

    def arrange(number, action):
        steps, take = itertools.count(1), TrainStep.__call__

        def act_and_take(train_step, *arguments):
            if next(steps) == number:
                action(train_step)
            return take(train_step, *arguments)

        monkeypatch.setattr(TrainStep, "__call__", act_and_take)

    return arrange


@pytest.fixture
def stop(during_step):
    """Calls `run`, and sends SIGTERM during its step number `after`."""

    def run_and_stop(run, after):
        during_step(after, lambda _: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SystemExit, match="143"):
            run()

    return run_and_stop
