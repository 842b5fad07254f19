import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

import fgvc_fast
from fgvc_fast import cli, devices

# For `benchmarks`. Last, so that an installed fgvc_fast wins over a source tree without its extension.
sys.path.append(str(Path(__file__).parents[1]))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
if not torch.cuda.is_available() and "FGVC_FAST_TEST_PTX" not in os.environ:
    # Triton reads this on import, and then runs kernels on CPU tensors.
    os.environ["TRITON_INTERPRET"] = "1"

TINY = {
    "transfg": {"backbone": "test_vit"},
    "trs_deit": {"backbone": "test_vit"},
    "baran": {"backbone": "resnet14t", "cardinality": 2, "group_width": 4, "resnext29": True, "channels": 16},
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _untouched_allocator(monkeypatch):
    """The command's settings of the allocator would outlast a test that calls it."""
    monkeypatch.setattr(cli, "keep_freed_memory", lambda: None)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """No test, nor a process that one starts, uses the user's image cache or its limits."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FGVC_FAST_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("FGVC_FAST_CACHE_GB", raising=False)
        patch.delenv("FGVC_FAST_GPU_CACHE_GB", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _a_gpu_only_by_name():
    """Tests that name no device compare with the CPU's figures. Those that name a GPU compare beyond TF32's digits."""
    with pytest.MonkeyPatch.context() as patch, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        patch.setattr(devices, "default_device", lambda: "cpu")
        yield


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="session")
def golden():
    """Loads inputs with the outputs of a method's public implementation; see golden/README.md."""

    def load(name):
        with np.load(Path(__file__).parent / "golden" / f"{name}.npz") as archive:
            return {key: torch.from_numpy(value) for key, value in archive.items()}

    return load


@pytest.fixture(scope="session")
def data_dir():
    if "FGVC_FAST_TEST_DATA" not in os.environ:
        pytest.skip("needs real photographs: set FGVC_FAST_TEST_DATA")
    return Path(os.environ["FGVC_FAST_TEST_DATA"])


@pytest.fixture
def tiny():
    """Builds a model with 5 classes on a very small backbone with random weights."""

    def build(name, num_classes=5, **options):
        options = {"backbone": "test_resnet", "image_size": 64, **TINY.get(name, {}), **options}
        model = fgvc_fast.create_model(name, num_classes, pretrained=False, **options)
        # Residual branches and new gates start at zero, which would hide the layers behind them from the tests.
        for parameter in model.parameters():
            if not parameter.any():
                parameter.data.normal_(std=0.2)
        return model

    return build
