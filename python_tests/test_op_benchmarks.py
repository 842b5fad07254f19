"""The op benchmark's own logic. Nothing here asserts a speed."""

import json
from dataclasses import replace

import pytest
import torch

from benchmarks.ops import __main__ as command
from benchmarks.ops import baselines, machine, measure, report, sweep
from benchmarks.ops.problems import PROBLEMS

TINY = {"batch": 4, "channels": 20, "others": 9, "groups": 3, "height": 6, "width": 7, "size": 5, "image_size": 224}
TINY |= {"rows": 5, "columns": 6, "depth": 8, "layers": 3, "heads": 2, "tokens": 9}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(command, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(machine, "SAMPLE_SECONDS", 0)
    monkeypatch.setattr(machine, "copy_rate", lambda device: 1e9)
    monkeypatch.setattr(machine, "matrix_rate", lambda device, dtype: 1e15)


def shrunk(workload):
    return replace(workload, shape={key: TINY.get(key, value) for key, value in workload.shape.items()})


@pytest.mark.parametrize("op", PROBLEMS)
def test_every_baseline_and_peer_computes_the_op(op):
    for workload in sweep.workloads(op, seed=0):
        if workload.dtype == "float32":
            *_, functions = measure.prepare(shrunk(workload), "cpu")  # raises unless they agree
            assert {name.partition("/")[0] for name in functions} >= {"ours", "eager", "compiled"}


def test_a_wrong_side_is_not_timed(monkeypatch, capsys):
    monkeypatch.setattr(baselines, "npair_loss", lambda features, labels: 0 * features.sum())
    with pytest.raises(SystemExit, match="2 workloads failed"):
        command.main(["npair_loss"], {"batch": 4, "branches": 2, "depth": 8}, device="cpu")
    assert "eager/formula differs from the reference" in capsys.readouterr().out


def test_a_shape_of_ones_own_gives_a_data_file(tmp_path, capsys):
    shape = {"batch": 2, "channels": 10, "height": 5, "width": 5, "groups": 2}
    command.main(["cross_channel_max_pool"], shape, dtypes=("float32",), device="cpu", output=tmp_path / "own.json")
    results = json.loads((tmp_path / "own.json").read_text())
    assert results["versions"]["torch"] == torch.__version__
    assert [record["channels_last"] for record in results["records"]] == [False, True]
    # 2,000 bytes in and 400 out, each way, at 1 GB/s.
    assert results["records"][0]["floor"] == {"forward": 2.4e-6, "step": 4.8e-6}
    assert "| `cross_channel_max_pool` | 2×10×5×5, groups 2 | float32 |" in capsys.readouterr().out


def test_the_summary_counts_the_fastest_baseline():
    def record(ours, floor):
        times = {"ours": [ours] * 3, "eager/a": [9] * 3, "compiled/a": [4] * 3, "peer/b": [8] * 3}
        peaks = {"ours": 3 * 2**20, "compiled/a": 2**20}
        return {"op": "anchor_nms", "forward": times, "floor": {"forward": floor}, "peak_bytes": peaks}

    row = report.summary_table([record(4, 1), record(1, 1)]).splitlines()[-1]
    assert row == "| `anchor_nms` | 2 | 2.0× | 2.00× | 1.00× | 50% | 2.0 | 3×: **missed** |"
