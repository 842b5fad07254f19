"""One update of the weights."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fgvc_fast.config import Phase, TrainConfig
from fgvc_fast.engine.compilation import compile_objective
from fgvc_fast.engine.optim import create_optimizer
from fgvc_fast.engine.ranks import ALONE, Ranks
from fgvc_fast.engine.runtime import Runtime, nvtx_range
from fgvc_fast.models import Model, Objective

MIN_LOSS_SCALE = 2.0**-14  # gradients that overflow even then are not float16's fault


def _freeze(model: Model[Any], config: TrainConfig) -> None:
    """Stop the early stages' weights from training, and put the layers with fixed statistics in eval mode."""
    layers = model.spec.backbone.early_layers(model, config.frozen_stages)
    for layer in layers:
        for parameter in layer.parameters(recurse=False):
            parameter.requires_grad_(False)
    if config.frozen_statistics:
        in_backbone = set(model.backbone.parameters())  # which a twin shares
        layers += [each for each in model.modules() if isinstance(each, nn.BatchNorm2d) and each.weight in in_backbone]
    for layer in layers:
        layer.training = False


class TrainStep:
    """A phase's optimiser and compiled objective. Calling it on this rank's part of a batch makes one update."""

    def __init__(
        self, objective: Objective[Any], config: TrainConfig, phase: Phase, runtime: Runtime, ranks: Ranks = ALONE
    ) -> None:
        self.objective, self.config, self.runtime, self.ranks = objective, config, runtime, ranks
        objective.train().zero_grad()
        objective.updates_itself = False
        objective.model.backbone.requires_grad_(not phase.freeze_backbone)
        _freeze(objective.model, config)
        self.parameters = {name: p for name, p in objective.model.named_parameters() if p.requires_grad}
        self.optimizer = create_optimizer(objective.model, config, phase)
        self.peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.dtype == torch.float16)
        if config.accumulate > 1:
            # Otherwise the first pass's gradients would stay in a CUDA graph's memory, which the second overwrites.
            for parameter in self.parameters.values():
                parameter.grad = torch.zeros_like(parameter)

        self.forward = compile_objective(objective, runtime.cuda_graphs) if runtime.compile else objective
        self.without_sync: Any = nullcontext
        if ranks.count > 1:  # for each phase anew, as DDP reduces only what was trainable when it was made
            self.forward = DistributedDataParallel(self.forward, gradient_as_bucket_view=True)
            self.forward.broadcast_buffers = False  # once before each evaluation is enough
            self.without_sync = self.forward.no_sync

    def __call__(self, images: Tensor, targets: Tensor, lr_factor: float = 1.0) -> dict[str, Tensor]:
        """Update at `lr_factor` times the peak rates, and return the loss's terms. It never waits for the device."""
        passes, terms, observed = self.config.accumulate, [], []
        for number, batch in enumerate(zip(images.chunk(passes), targets.chunk(passes), strict=True), 1):
            if self.runtime.cuda_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            with nullcontext() if number == passes else self.without_sync():
                with nvtx_range("forward"), self.runtime.autocast():
                    step = self.forward(*batch)
                # Copies, since a CUDA graph reuses the memory of its outputs.
                terms.append(torch.stack(list(step.losses.values())))
                observed.append([rows.clone() for rows in step.observed])
                with nvtx_range("backward"):
                    self.scaler.scale(step.loss / passes).backward()
        with nvtx_range("optimizer"):
            self._update_weights(lr_factor)
            self.objective.update_state([self.ranks.concatenate(torch.cat(r)) for r in zip(*observed, strict=True)])
        return dict(zip(step.losses, torch.stack(terms).mean(0), strict=True))

    def _update_weights(self, lr_factor: float) -> None:
        if self.config.clip_grad_norm is not None:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.config.clip_grad_norm)
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * lr_factor  # the optimiser is outside the compiled graph, so this recompiles nothing
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=self.config.accumulate == 1)

    def check_loss_scale(self) -> None:
        """Stop a float16 run that skips every update. This waits for the device."""
        if self.scaler.get_scale() < MIN_LOSS_SCALE:
            raise FloatingPointError(
                f"the gradients are not finite at any loss scale; {self.runtime.divergence_advice}"
            )

    def optimizer_state(self) -> dict[str, Tensor]:
        """The optimiser's tensors, named as in `classifier.weight/exp_avg`."""
        state = self.optimizer.state
        return {f"{name}/{key}": value for name, p in self.parameters.items() for key, value in state[p].items()}

    def restore(self, optimizer_state: dict[str, Tensor], scaler_state: dict[str, Any]) -> None:
        """Continue in the middle of the phase."""
        for entry, value in optimizer_state.items():
            name, _, key = entry.rpartition("/")
            parameter = self.parameters[name]
            # Fused optimisers walk through memory, so their state must be laid out as the parameter is.
            value = value.to(parameter.device) if key == "step" else torch.empty_like(parameter).copy_(value)
            self.optimizer.state[parameter][key] = value
        if scaler_state:
            self.scaler.load_state_dict(scaler_state)
