import torch

import fgvc_fast
from fgvc_fast.engine.step import TrainStep


def test_the_saved_model_is_the_mean_of_the_last_steps(train, monkeypatch):
    states, take = [], TrainStep.__call__

    def take_and_record(step, *arguments):
        losses = take(step, *arguments)
        states.append({name: value.clone() for name, value in step.objective.model.state_dict().items()})
        return losses

    monkeypatch.setattr(TrainStep, "__call__", take_and_record)
    saved = fgvc_fast.load(train(epochs=2, average=0.5, schedule="constant").checkpoint).state_dict()
    assert len(states) == 6
    for name, value in saved.items():
        last = torch.stack([state[name] for state in states[3:]])
        torch.testing.assert_close(value, last.mean(0) if value.is_floating_point() else last[-1])
