"""What each rank of test_distributed.py runs, in the folder that it fills: python two_ranks.py SETTINGS."""

import json
import os
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import fgvc_fast
from fgvc_fast.engine.step import TrainStep
from fgvc_fast.validation import InputError

RANK = int(os.environ["RANK"])
BACKBONES = {
    "transfg": {"backbone": "test_vit"},
    "trs_deit": {"backbone": "test_vit"},
    "baran": {"backbone": "resnet14t", "options": {"cardinality": 2, "group_width": 4, "resnext29": True}},
}
train, take = partial(fgvc_fast.train, **json.loads(sys.argv[1])), TrainStep.__call__


def sums(tensors):
    return {name: None if tensor is None else tensor.double().abs().sum().item() for name, tensor in tensors}


def trace(**settings):
    """What each step of a run saw and did."""
    steps = []

    def record(self, images, targets, lr_factor):
        step = {"images": images.sum().item()}
        hook = self.optimizer.register_step_pre_hook(
            lambda *_: step.update(gradients=sums((name, p.grad) for name, p in self.parameters.items()))
        )
        losses = take(self, images, targets, lr_factor)
        hook.remove()
        step["state"] = sums([*self.objective.named_parameters(), *self.objective.named_buffers(recurse=False)])
        steps.append(step)
        return losses

    with patch.object(TrainStep, "__call__", record):
        train(**settings)
    return steps


def stop(**settings):
    """Stop a run after its first step, by a signal to one rank."""

    def signal_and_take(*arguments):
        if RANK == 1:
            signal.raise_signal(signal.SIGTERM)
        return take(*arguments)

    with patch.object(TrainStep, "__call__", signal_and_take), suppress(SystemExit):
        train(**settings)


def refusal(**settings):
    try:
        train(**settings)
    except InputError as error:
        return str(error)


seen = {}
for name in fgvc_fast.list_models():
    phases = [{"freeze_backbone": True}, {"share": 3}] if name == "bcnn" else [{}]
    seen[name] = trace(
        model=name, out=name, epochs=2 if name == "bcnn" else 1, phases=phases, **BACKBONES.get(name, {})
    )
with patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
    seen["compiled"] = trace(model="osme_mamc", out="compiled", compile=True, accumulate=2, batch_size=16, epochs=3)
stop(model="cal", out="cal resumed")
train(model="cal", out="cal resumed")
stop(model="osme_mamc", out="unfinished")
train(model="osme_mamc", out="begun alone")
seen["refusals"] = [refusal(out="plain"), refusal(seed=RANK), refusal(batch_size=5)]
Path(f"rank {RANK}.json").write_text(json.dumps(seen))
