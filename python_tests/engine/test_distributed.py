import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from torch.testing import assert_close

import fgvc_fast
from fgvc_fast.engine import evaluate
from fgvc_fast.engine.step import TrainStep

SETTINGS = {"backbone": "test_resnet", "pretrained": False, "image_size": 64, "epochs": 1, "batch_size": 8}
SETTINGS |= {"optimizer": "sgd", "lr": 0.01, "device": "cpu", "precision": "float32"}


@pytest.fixture(scope="module")
def folder(birds, tmp_path_factory):
    """Where two gloo ranks under torchrun have run two_ranks.py, on 9 training and 5 test images."""
    folder = tmp_path_factory.mktemp("ranks")
    data = shutil.copytree(birds, folder / "data", ignore=shutil.ignore_patterns("14.png"))
    take = TrainStep.__call__
    stopping = patch.object(TrainStep, "__call__", lambda *step: signal.raise_signal(signal.SIGTERM) or take(*step))
    with stopping, pytest.raises(SystemExit):
        fgvc_fast.train(model="osme_mamc", data=data, out=folder / "begun alone", accumulate=2, **SETTINGS)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    script = [Path(__file__).with_name("two_ranks.py"), json.dumps(SETTINGS | {"data": "data"})]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback, *script]
    interface = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    variables = {"GLOO_SOCKET_IFNAME": interface, "XDG_CACHE_HOME": str(folder)}
    subprocess.run(command, cwd=folder, env=os.environ | variables, check=True, timeout=900)
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    return [json.loads((folder / f"rank {rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", [*fgvc_fast.list_models(), "compiled"])
def test_two_ranks_stay_in_step(seen, name):
    assert len(seen[0][name]) >= 2
    for first, second in zip(seen[0][name], seen[1][name], strict=True):
        assert first["images"] != second["images"]
        assert None not in first["gradients"].values()
        assert first["gradients"] == second["gradients"]
        assert first["state"] == second["state"]
    assert seen[0][name][-1]["gradients"].keys() >= {key.removeprefix("model.") for key in first["state"]} - {"centres"}


def test_running_centres_are_part_of_what_stays_in_step(seen):
    assert seen[1]["cal"][0]["state"]["centres"] > 0


@pytest.mark.parametrize("name", fgvc_fast.list_models())
def test_five_images_on_two_ranks_count_five_and_score_as_in_one_process(folder, name):
    record = json.loads((folder / name / "result.json").read_text())
    assert (record["environment"]["ranks"], record["environment"]["total_batch"]) == (2, 8)
    assert record["scores"]["test"]["standard"] == vars(evaluate(folder / name, device="cpu").score)
    assert record["scores"]["test"]["standard"]["images"] == 5


def test_two_ranks_resume_exactly_after_a_signal_to_one(folder):
    assert len({(folder / run / "model.safetensors").read_bytes() for run in ("cal", "cal resumed")}) == 1


def test_a_run_goes_on_with_fewer_ranks_or_more(folder):
    """Two passes on one rank do what one pass on each of two does."""
    assert "up to step 1 the run had" in fgvc_fast.train(resume=folder / "unfinished", accumulate=2).notes[-1]
    expected = dict(fgvc_fast.load(folder / "osme_mamc").named_parameters())
    for run in ("unfinished", "begun alone"):
        assert_close(dict(fgvc_fast.load(folder / run).named_parameters()), expected)


def test_every_rank_hears_of_a_refusal(seen):
    assert seen[0]["refusals"] == seen[1]["refusals"]
    reasons = ["already holds a run", "rank 1 has seed 1, not 0", "multiple of 2, got 5"]
    assert all(reason in refusal for reason, refusal in zip(reasons, seen[1]["refusals"], strict=True))
