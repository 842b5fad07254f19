"""The mean of a model's weights and statistics over the last steps of a run."""

import torch
from torch import Tensor, nn

from fgvc_fast.models.saved import distinct_state


class WeightAverage:
    """Averages the model after each of the last `share` of `steps` steps, and then puts the mean in its place.

    Args:
        mean: What a checkpoint holds of it so far.
    """

    def __init__(self, model: nn.Module, share: float, steps: int, mean: dict[str, Tensor]) -> None:
        self.steps = range(steps - round(share * steps), steps)
        self.current = {name: value for name, value in distinct_state(model).items() if value.is_floating_point()}
        self.mean = {name: torch.empty_like(now).copy_(mean[name]) for name, now in self.current.items() if mean}

    def update(self, step: int) -> None:
        """Call after every step."""
        if step not in self.steps:
            return
        current = list(self.current.values())
        if step == self.steps[0]:
            self.mean = {name: value.clone() for name, value in self.current.items()}
        else:
            torch._foreach_lerp_(list(self.mean.values()), current, 1 / (step - self.steps[0] + 1))
        if step == self.steps[-1]:
            torch._foreach_copy_(current, list(self.mean.values()))
            self.mean = {}
