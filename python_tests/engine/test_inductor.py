"""Training as it is by default on a GPU: compiled by Inductor, and replayed as CUDA graphs."""

import copy
import os
import socket
from dataclasses import asdict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

import fgvc_fast
from fgvc_fast.config import Phase, TrainConfig
from fgvc_fast.engine.compilation import compiler_settings
from fgvc_fast.engine.ranks import Ranks
from fgvc_fast.engine.runtime import Runtime
from fgvc_fast.engine.step import TrainStep

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 9

pytestmark = pytest.mark.skipif(
    DEVICE == "cpu" and "FGVC_FAST_TEST_INDUCTOR" not in os.environ,
    reason="a minute a model on a CPU: set FGVC_FAST_TEST_INDUCTOR",
)


@pytest.fixture(autouse=True)
def _graphs_are_replayed():
    """Torch falls back from CUDA graphs with only a line in its log."""
    counters.clear()
    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        yield
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert replay.call_count >= STEPS or DEVICE == "cpu"


@pytest.fixture
def process_group(monkeypatch):
    """Of one process, which is enough for DDP's hooks, buckets and collectives to run."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0")))
    dist.init_process_group(dist.get_default_backend_for_device(DEVICE), store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("name", fgvc_fast.list_models())
def test_every_model_trains_and_is_validated(name, train, tiny):
    like = tiny(name)
    options = {key: value for key, value in asdict(like.options).items() if value is not None}
    settings = {"device": DEVICE, "precision": "auto", "compile": True, "validate_every": 1, "image_scales": [1]}
    result = train(model=name, epochs=STEPS // 3, backbone=like.spec.backbone.name, options=options, **settings)
    assert len({epoch["loss"] for epoch in result.history}) == STEPS // 3  # a stale graph would repeat itself


@pytest.mark.parametrize(("accumulate", "ranks"), [(1, 1), (2, 1), (1, 2), (2, 2)])
def test_the_updates_are_those_of_eager_mode(accumulate, ranks, tiny, process_group):
    eager = tiny("plain", backbone="test_vit").objective().to(DEVICE)
    compiled, steps = copy.deepcopy(eager), []
    for objective in (eager, compiled):
        settings = {"device": DEVICE, "precision": "float32", "optimizer": "sgd", "lr": 0.01, "accumulate": accumulate}
        config = TrainConfig(**settings, compile=objective is compiled)
        steps.append(TrainStep(objective, config, Phase(), Runtime.choose(config), Ranks(count=ranks)))
    batches = [(torch.randn(4, 3, 64, 64, device=DEVICE), torch.randint(5, (4,), device=DEVICE)) for _ in range(STEPS)]
    with compiler_settings(config):
        losses = [[step(*batch) for batch in batches] for step in steps]
    torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)
