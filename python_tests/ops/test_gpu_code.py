"""What the compilers show about the GPU kernels at the models' shapes. None of this is a run on a GPU."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from fgvc_fast import _C, ops
from fgvc_fast.testing import cases

from .no_gpu import emulation

ROOT = Path(__file__).parents[2]
ARCHITECTURES = (80, 90)
MULTIPROCESSORS = 132  # an H100's

# Call: (launches forward, launches backward, bytes forward, bytes backward). Bytes are those of every launch's tensors,
# as a multiple of the call's inputs and outputs.
BUDGETS = {
    "osme": (3, 4, 1.1, 1.6),
    "cse": (6, 7, 1.4, 2.1),  # its two gates run in turn, and `x` is read before and after them
    "group_max": (1, 1, 1.05, 1.05),
    "mc_loss": (2, 1, 1.15, 2.15),
    "baran": (2, 1, 1.45, 2.45),
    "bcnn": (2, 3, 1.45, 3.6),
    "cal": (2, 4, 1.05, 2.2),
    "norm": (3, 4, 1.55, 2.55),
    "gated_norm": (3, 4, 1.4, 2.45),
    "crops": (1, 1, 1.01, 1.01),
    "squares": (1, 0, 1.9, 0),  # the whole uint8 pictures count as moved, but not as inputs
    "raw_squares": (1, 0, 2.8, 0),
    "npair": (1, 1, 1.1, 2.1),
    "wide_npair": (3, 1, 2.55, 3.05),
    "distances": (1, 2, 1.01, 2.75),
    "rollout": (12, 0, 2.1, 0),  # one per layer and one more; the normalisers need a pass of their own
}
# Kernels on [B, C] or [B, K] values, whose time is latency.
SMALL = {
    "first_layer",
    "second_layer",
    "first_layer_backward",
    "second_layer_backward",
    "weights_backward",
    "_reduce_losses",
}
PRODUCTS = SMALL - {"_reduce_losses"} | {"_take_roots", "_whole_loss", "_distances", "_distances_backward", "_step"}
SMALL |= {"_finish_statistics", "_finish_sums", "_affine_gradients"}
# The kernels that stream whole maps in, and out. Crops gather their input.
VECTOR_LOADS = {"squeeze", "scale", "correlate", "_pool", "_pool_groups", "_spread_losses", "_normalise", "_project"}
VECTOR_LOADS |= PRODUCTS | {"_product_gradient", "_sum_deviations", "_scale_and_add", "_sum_gradients"}
VECTOR_LOADS |= {"_input_gradient"}
VECTOR_STORES = {"scale", "spread", "_route", "_spread_losses", "_take_roots", "_normalise", "_product_gradient"}
VECTOR_STORES |= {"_crop", "_crop_backward", "_crop_normalize", "_scale_and_add", "_input_gradient"}


@pytest.fixture(scope="module")
def reports():
    script = Path(__file__).parent / "no_gpu" / "compile_only.py"
    variables = os.environ | {"TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}
    jobs = {
        architecture: subprocess.Popen(
            [sys.executable, script, str(architecture)], env=variables, stdout=subprocess.PIPE
        )
        for architecture in ARCHITECTURES
    }
    return {architecture: json.loads(job.communicate()[0]) for architecture, job in jobs.items()}


@pytest.fixture(params=ARCHITECTURES, ids="sm_{}".format)
def by_batch(request, reports):
    return reports[request.param]


def launches(report):
    for name, call in report.items():
        for launch in call["forward"] + call["backward"]:
            if launch["kernel"] != "library":
                yield name, launch


def test_every_kernel_is_compiled(by_batch):
    sources = "".join(path.read_text() for path in Path(ops.__file__).parent.glob("*/gpu*.py"))
    launched = set(re.findall(r"@triton\.jit.*\ndef (\w+)\([^)]*\) -> None", sources))
    assert {launch["kernel"] for _, launch in launches(by_batch["8"])} == launched


def test_no_kernel_spills_registers(by_batch):
    assert [(name, launch) for name, launch in launches(by_batch["8"]) if launch["spilled_bytes"]] == []


def test_products_use_tensor_cores(by_batch):
    assert {launch["kernel"] for _, launch in launches(by_batch["8"]) if launch["tensor_cores"]} == PRODUCTS


def test_maps_move_as_vectors(by_batch):
    for name, launch in launches(by_batch["8"]):
        assert launch["load_bytes"] == 16 or launch["kernel"] not in VECTOR_LOADS, (name, launch)
        assert launch["store_bytes"] == 16 or launch["kernel"] not in VECTOR_STORES, (name, launch)


def test_batch_8_fills_the_gpu(by_batch):
    for name, launch in launches(by_batch["8"]):
        if launch["kernel"] not in SMALL and "npair" not in name:
            assert launch["programs"] >= MULTIPROCESSORS, (name, launch)


def test_launches_and_bytes_stay_in_budget(by_batch):
    for name, call in by_batch["8"].items():
        forward, backward, *limits = BUDGETS[name.partition("/")[0]]
        assert (len(call["forward"]), len(call["backward"])) == (forward, backward), name
        for direction, limit in zip(("forward", "backward"), limits, strict=True):
            assert sum(launch["bytes"] for launch in call[direction]) <= limit * call["least_bytes"], (name, direction)


def test_a_new_batch_size_compiles_nothing(by_batch):
    compiled = {launch["binary"] for _, launch in launches(by_batch["8"])}
    assert {launch["binary"] for report in by_batch.values() for _, launch in launches(report)} == compiled


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_cuda_nms_compiles_to_one_kernel_without_spills(architecture, tmp_path):
    assert _C.cuda_version, "nvcc is present, but the extension was built without it"
    command = ["nvcc", "-std=c++17", "--fmad=false", f"-arch=sm_{architecture}", "-cubin", "-Xptxas=-v", "-I", ROOT]
    source = ROOT / "kernels" / "cuda" / "anchor_nms.cu"
    log = subprocess.run([*command, source, "-o", tmp_path / "nms.cubin"], capture_output=True, text=True, check=True)
    assert re.findall(r"(\d+) bytes spill stores", log.stderr) == ["0"]


def test_cuda_nms_has_no_data_race_under_emulation(tmp_path):
    arguments = cases.nms(2, 100, 5, 0.25).arguments()
    picks = torch.empty(2, 5, dtype=torch.int64)
    emulation.build(tmp_path, "thread")(*arguments, picks)
    assert torch.equal(picks, ops.anchor_nms(*arguments))


@pytest.mark.skipif(torch.cuda.is_available(), reason="checks the interpreter")
def test_the_interpreter_catches_an_overrun(triton_on_cpu):
    kernel = import_module("fgvc_fast.ops.cross_channel_max_pool.gpu").cross_channel_max_pool_forward
    with pytest.raises(Exception, match="out of bounds"):
        kernel(torch.zeros(2, 4, 2, 2), 2, torch.empty(1, 2, 2, 2), torch.empty(2, 2, 2, 2, dtype=torch.uint8))
