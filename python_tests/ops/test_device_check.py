"""`fgvc-fast info --check`."""

import os
import re

import pytest
import torch

from fgvc_fast import cli, ops
from fgvc_fast.ops import _registration
from fgvc_fast.testing.device_check import trials


def check(capsys, device):
    status = cli.main(["info", "--check", "--device", device])
    report = capsys.readouterr().out
    return status, re.findall(r"^  (\w+) +\w+ +(ok|FAILED)", report, re.MULTILINE), report


def test_every_op_passes_and_the_report_names_the_machine(capsys, device):
    state, precision = torch.get_rng_state(), torch.backends.cuda.matmul.fp32_precision
    status, rows, report = check(capsys, device)
    assert status == 0, report
    assert set(rows) == {(op, "ok") for op in (*ops.describe_backends(), "conv2d", "self_attention")}
    assert all(fact in report for fact in (torch.__version__, "hardware", "instruction set", "CUDA kernels"))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.backends.cuda.matmul.fp32_precision == precision


def refuse(output):
    raise RuntimeError("no kernel image is available\nfor execution on the device")


@pytest.mark.parametrize(
    ("kernel", "spoil", "words"),
    [
        ("crop_regions_forward", lambda output: output.mul_(1.0001), "in result 1 of 2"),
        ("multi_excite_backward", lambda output: output[-1, -1].zero_(), "in result 6 of 6"),
        ("mutual_channel_loss_backward", lambda output: output[0, 0, 0, 0].fill_(torch.nan), "FAILED nan"),
        ("anchor_nms_forward", lambda output: output[0, 0].add_(1), "0.0e+00  in result 1 of 1"),
        ("bilinear_pool_backward", refuse, "FAILED RuntimeError: no kernel image is available\n"),
    ],
    ids=["value", "gradient", "nan", "index", "error"],
)
def test_a_planted_fault_is_caught_and_named(kernel, spoil, words, capsys, monkeypatch):
    launch = _registration.launch

    def faulty(package, name, first, arguments):
        launch(package, name, first, arguments)
        if name == kernel:
            spoil(arguments[-1])

    monkeypatch.setattr(_registration, "launch", faulty)
    status, rows, report = check(capsys, "cpu")
    assert status == 1
    assert {op for op, verdict in rows if verdict == "FAILED"} == {kernel.rpartition("_")[0]}
    assert words in report
    assert ("Traceback" in report) == (spoil is refuse)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sound_kernels_raise_no_alarm(dtype, kernel_device, request):
    if "simulated" in request.node.name and "FGVC_FAST_TEST_PTX" not in os.environ:
        pytest.skip("too slow to interpret")
    for trial in (each for each in trials(dtype) if each.case.op in ops.describe_backends()):
        assert all(difference.is_rounding for difference in trial.outcome(torch.device(kernel_device))), trial
