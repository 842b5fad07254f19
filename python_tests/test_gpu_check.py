"""The GPU check's own logic."""

import sys

import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check import Stage


def test_the_wheels_cover_the_extras_but_not_the_package_or_torch():
    names = set(map(gpu_check._name, gpu_check.requirements()))
    assert names >= {"cmake", "timm", "jsonargparse", "onnxruntime", "tensorboard", "pytest-xdist"}
    assert not names & {"fgvc-fast", "torch", "torchvision", "triton"}


def test_each_stage_fits_ten_minutes_with_the_build_and_all_fit_thirty(tmp_path):
    minutes = [stage.minutes for stage in gpu_check.stages(tmp_path, "cuda", "[cse]").values()]
    assert gpu_check.BUILD.minutes + max(minutes) < 10
    assert gpu_check.BUILD.minutes + sum(minutes) <= 30


@pytest.mark.parametrize(
    ("statuses", "outcome"),
    [([], "skipped"), ([0, 0], "passed"), ([1, 0], "FAILED"), ([0, 124], "ran out of time"), ([1, 124], "FAILED")],
)
def test_no_command_hides_anothers_failure(statuses, outcome, tmp_path):
    commands = [[sys.executable, "-S", "-c", f"print('ran'); raise SystemExit({status})"] for status in statuses]
    assert gpu_check.run_stage("stage", Stage(60, commands), tmp_path, None) == outcome
    assert (tmp_path / "stage.log").read_text() == "ran\n" * len(statuses)
