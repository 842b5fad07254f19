import os

import numpy as np
import pytest
import torch

from fgvc_fast import _C
from fgvc_fast.ops import _backend, _registration, use_backend

from .no_gpu import emulation

# Without a GPU, "simulated_gpu" is `triton_on_cpu` and the CUDA emulator, on CPU tensors.
GPU = "gpu" if torch.cuda.is_available() else "simulated_gpu"
KERNELS = [*_C.instruction_sets(), GPU]


@pytest.fixture(scope="session")
def emulated_nms(tmp_path_factory):
    return emulation.build(tmp_path_factory.mktemp("emulator"), "address,undefined")


@pytest.fixture(scope="session")
def triton_on_cpu():
    """Triton's interpreter or, with FGVC_FAST_TEST_PTX=90 for example, the code that it compiles for sm_90."""
    from .no_gpu import interpreter, ptx

    if architecture := os.environ.get("FGVC_FAST_TEST_PTX"):
        ptx.install(int(architecture))
    else:
        interpreter.patch()


@pytest.fixture(autouse=True)
def _poison_new_tensors(monkeypatch):
    """`torch.empty` then returns NaN or the largest integer, so an element that a kernel misses fails its test."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def kernel_device(request, monkeypatch):
    """Runs the test once on each build of the kernels, and gives the device that its tensors belong on."""
    if request.param == "gpu":
        with use_backend("gpu"):
            yield "cuda"
    elif request.param == "simulated_gpu":

        def launch(package, name, first, arguments):
            is_nms = name == "anchor_nms_forward"
            kernel = request.getfixturevalue("emulated_nms") if is_nms else _registration.gpu_kernel(package, name)
            with np.errstate(all="ignore"):
                kernel(*arguments)

        request.getfixturevalue("triton_on_cpu")
        monkeypatch.setattr(_registration, "launch", launch)
        with use_backend("cpu"):
            yield "cpu"
    elif request.param == "reference":
        with use_backend("reference"):
            yield "cpu"
    else:
        default = _C.instruction_set()
        _backend.set_instruction_set(request.param)
        with use_backend("cpu"):
            yield "cpu"
        _backend.set_instruction_set(default)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("with_reference"):
        metafunc.parametrize("kernel_device", ["reference", *KERNELS], indirect=True)
    elif "kernel_device" in metafunc.fixturenames:
        metafunc.parametrize("kernel_device", KERNELS, indirect=True)
