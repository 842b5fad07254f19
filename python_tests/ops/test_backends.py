"""Choosing a back end, and the errors that are particular to each op."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from fgvc_fast import _C, create_model, ops
from fgvc_fast.ops import _backend
from fgvc_fast.testing import cases
from fgvc_fast.testing.comparison import run

from .cases import BASIC


def profiled_ops(case):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(case, case.arguments())
    return {event.name for event in profile.events() if event.name.startswith("fgvc_fast::")}


@pytest.mark.parametrize("case", BASIC, ids=str)
def test_kernels_run_unless_the_reference_is_requested(case):
    assert any(name.startswith(f"fgvc_fast::{case.op}_") for name in profiled_ops(case))
    with ops.use_backend("reference"):
        assert not profiled_ops(case)


def test_a_compiled_function_follows_the_back_end():
    graphs = []
    compiled = torch.compile(ops.bilinear_pool, backend=lambda graph, _: graphs.append(graph.code) or graph)
    compiled(torch.rand(1, 2, 2, 2))
    with ops.use_backend("reference"):
        compiled(torch.rand(1, 2, 2, 2))
    assert ["fgvc_fast" in code for code in graphs] == [True, False]


def test_an_unavailable_back_end_is_an_error():
    with ops.use_backend("gpu"), pytest.raises(RuntimeError, match="'gpu' back end cannot run bilinear_pool"):
        ops.bilinear_pool(torch.rand(1, 2, 2, 2))
    with pytest.raises(ValueError, match="got 'tpu'"), ops.use_backend("tpu"):
        pass


@pytest.mark.parametrize("case", BASIC, ids=str)
def test_other_devices_take_the_reference(case):
    assert all(result.is_meta for result in run(case, case.arguments("meta")))


def test_a_build_without_nvcc_says_so(monkeypatch):
    monkeypatch.setitem(_backend._missing, "CUDA", "the extension was built without nvcc")
    described = ops.describe_backends()
    assert described["anchor_nms"]["cuda"] == "reference (the extension was built without nvcc)"
    assert described["npair_loss"] == {"cpu": f"C++ ({_C.instruction_set()})", "cuda": "Triton"}


@pytest.mark.parametrize(("major", "backend"), [(7, "reference (Triton needs compute capability 8.0)"), (8, "Triton")])
def test_a_card_that_triton_does_not_support_takes_the_reference(major, backend, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(major=major))
    monkeypatch.setitem(_backend._missing, "CUDA", "")
    described = ops.describe_backends()
    assert (described["npair_loss"]["cuda"], described["anchor_nms"]["cuda"]) == (backend, "CUDA")


def test_a_model_can_be_built_on_the_cpu_for_the_gpu_back_end():
    with ops.use_backend("gpu"):
        model = create_model("cse", 3, backbone="resnet18", pretrained=False, image_size=64)
    assert model.backbone.channels == [256, 512]


def test_importing_the_ops_reads_the_environment_and_loads_little():
    script = (
        "import sys, fgvc_fast.ops as ops;"
        "print(ops.build_info()['instruction set'], ops.describe_backends()['npair_loss']['cpu'],"
        "      sorted({'timm', 'torchvision', 'triton', 'torch._dynamo'} & set(sys.modules)))"
    )
    variables = os.environ | {"FGVC_FAST_BACKEND": "reference", "FGVC_FAST_CPU": "baseline"}
    output = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert output == "baseline reference (requested) []\n"


MAPS, ROWS, TOKENS = torch.zeros(2, 4, 3, 3), torch.zeros(2, 4), [torch.zeros(1, 1, 3, 2)]
LABELS, BOXES = torch.zeros(2, dtype=torch.int64), torch.zeros(4, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.mutual_channel_loss(MAPS, LABELS, 5), "got num_classes=5 for 4 channels"),
        (lambda: ops.mutual_channel_loss(MAPS, LABELS[:1], 2), r"target must have shape \[2\], got \[1\]"),
        (lambda: ops.mutual_channel_loss(MAPS, LABELS, 2, mask=torch.ones(3)), r"mask must have shape \[4\]"),
        (lambda: ops.cross_channel_max_pool(MAPS, 0), "num_groups must be between 1 and 4, got 0"),
        (lambda: ops.cross_channel_max_pool(MAPS, 2.0), "must be an integer, got 2.0"),
        (lambda: ops.cross_channel_max_pool(MAPS[:, :, :0], 2), r"got \[2, 4, 0, 3\]"),
        (lambda: ops.multi_excite(*cases.excite((1, 2, 2, 2), 1, 1).make(), pool="sum"), "got 'sum'"),
        (lambda: ops.bilinear_pool(MAPS, MAPS[..., :2]), r"\[2, Cy, 3, 3\], got \[2, 4, 3, 2\]"),
        (lambda: ops.bilinear_pool(MAPS, eps=-1), "got -1"),
        (lambda: ops.bilinear_pool([1.0]), "must be a tensor, got list"),
        (lambda: ops.anchor_nms(ROWS, BOXES, 0, 0.5), "k must be between"),
        (lambda: ops.anchor_nms(ROWS, BOXES, 1, 25), "got 25"),
        (lambda: ops.pairwise_distances(ROWS, metric="l1"), "got 'l1'"),
        (lambda: ops.npair_loss(torch.zeros(2, 9000, 1), LABELS), "16384, got 18000"),
        (lambda: ops.crop_regions(MAPS, torch.zeros(2, 1, 4), 3), "got torch.float32"),
        (lambda: ops.crop_normalize(*cases.squares(1, 2).make(), std=(1, 0, 1)), r"and \(1, 0, 1\)"),
        (lambda: ops.crop_normalize(*cases.squares(1, 2).make(), std=(2, 2, 2), dtype=torch.uint8), "got torch.uint8"),
        (lambda: ops.attention_rollout(TOKENS, TOKENS, rows=(3,)), "between 0 and 2, got 3"),
        (lambda: ops.attention_rollout(TOKENS, TOKENS * 2), "got 1 and 2"),
    ],
)
def test_bad_arguments_are_quoted(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_offsets_beyond_32_bits(device):
    # 2.2e9 outputs, 4.4 GB. The pages are left unfilled to save time.
    torch.use_deterministic_algorithms(False)
    x = torch.rand(2100, 1024, 1, 1, device=device).bfloat16()
    assert torch.equal(ops.bilinear_pool(x)[-1], ops.bilinear_pool(x[-1:])[0])


def test_squares_beyond_32_bit_offsets(device):
    torch.use_deterministic_algorithms(False)  # leaves the 4.5 GB untouched
    pixels = torch.empty(1_500_000_000, 3, dtype=torch.uint8, device=device)
    pixels[-4:] = torch.arange(12).view(4, 3)
    square = ops.crop_normalize(pixels, torch.tensor([[len(pixels) - 4, 2, 0, 0]], device=device), 2)
    assert square.movedim(1, 3).flatten().tolist() == list(range(12))
