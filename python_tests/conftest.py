import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

# For `benchmarks`. Last, so that an installed fgvc_fast wins over a source tree without its extension.
sys.path.append(str(Path(__file__).parents[1]))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
if not torch.cuda.is_available():
    # Triton reads this on import, and then runs kernels on CPU tensors.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """No test, nor a process that one starts, uses the user's image cache or its limits."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FGVC_FAST_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("FGVC_FAST_CACHE_GB", raising=False)
        patch.delenv("FGVC_FAST_GPU_CACHE_GB", raising=False)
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
